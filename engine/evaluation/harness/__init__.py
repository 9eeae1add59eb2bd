"""Runs lm-evaluation-harness in a process of its own, beside rank 0. Only that process imports it and reads its data.

The harness seeds the global generators, sets variables and may work for an hour in one call. So kept apart, it cannot
change a training run, and a stop need not wait for it.

`process` starts it, and `main` is what it runs. `tasks` and `trust` load the tasks, `text` tokenises their
prompts, and `model` is the harness's `LM`.
"""
