"""A real chat model tuned with LoRA and loaded by PEFT; and the memory that LoRA and QLoRA take, measured on a CPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from .planner import MIB, predicted_and_measured, run_parts

ANSWERS = {
    "Who waits at home?": "Penelope, at her loom.",
    "Name the dog.": "He is called Argos.",
    "How long was the trip?": "Ten years at sea.",
}
TUNING = "smollm2-135m-lora parallel.sp=2 data.seq_len=160 train.steps=12 optimizer.lr=2e-3 log.every=1"
LARGE = (
    "model.hidden_size=1024 model.intermediate_size=4096 model.num_hidden_layers=12 data.seq_len=8 "
    "train.dtype=bf16 memory.mode=lean"
)


def answers() -> None:
    """SmolLM2-135M-Instruct's greedy answers, without and with an adapter trained at sp2."""
    import peft
    import transformers

    from ithaca.tools.cli import export

    with tempfile.TemporaryDirectory() as folder:
        chats, run, adapter = (Path(folder, name) for name in ("chats.jsonl", "run", "adapter"))
        chats.write_text("".join(json.dumps({"instruction": q, "output": a}) + "\n" for q, a in ANSWERS.items()))
        train = ["train", *TUNING.split(), f"data.train={chats}", f"run.dir={run}", "--nproc", "2"]
        subprocess.run([sys.executable, "-m", "ithaca.tools", *train], check=True)
        export(run, adapter, "peft", None)
        model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)

    def answer(question: str) -> str:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    print("| Question | Before | After | As taught |\n|---|---|---|---|")
    for question, taught in ANSWERS.items():
        with model.disable_adapter():
            before = answer(question)
        after = answer(question)
        print(f"| {question} | {before!r} | {after!r} | {after == taught} |", flush=True)


def memory() -> None:
    """Peak resident memory of one rank, in bf16, on samples so short that the weights decide it."""
    print("| Settings | Estimated MiB | Measured MiB | Error |\n|---|---|---|---|")
    for keys in ("lora.rank=16 lora.quantize=nf4", "lora.rank=16", "lora.rank=0 train.steps=2"):
        predicted, measured = predicted_and_measured(1, f"{LARGE} {keys}")
        print(
            f"| {keys} | {predicted / MIB:,.0f} | {measured / MIB:,.0f} | {predicted / measured - 1:+.1%} |", flush=True
        )


if __name__ == "__main__":
    run_parts(__doc__, answers=answers, memory=memory)
