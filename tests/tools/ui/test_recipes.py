"""The page meets a recipe's folder."""

from ithaca.engine.config.load import load_recipe
from ithaca.engine.training.recipe_folder import write_recipe
from tests.tools.ui.helpers import TINY, make_run
from tests.tools.ui.test_states import write_lock

STAGES = "stages=[{name: a}, {name: b}]"


def test_a_recipes_job_saves_before_it_stops_and_the_page_neither_resumes_nor_plans_one(api, slurm):
    recipe = api.root / "recipe"
    write_recipe(load_recipe("tiny", [f"run.dir={recipe}", STAGES]))
    (recipe / "slurm").mkdir()
    assert "does not resume a recipe" in api.post("resume", 400, name="recipe", where="local")["error"]
    assert "stages cannot be set" in api.post("plan", 400, choices=TINY | {"overrides": repr(STAGES)})["error"]

    write_lock(make_run(recipe / "a", 3), name="process 1 on n1, Slurm job 7")
    slurm.queue = f"7|RUNNING|None|{recipe}/slurm/train-0123.sbatch\n"
    api.post("stop", name="recipe")
    assert slurm.commands == ["scontrol update JobId=7 Requeue=0", "scancel --signal=USR1 7"]
