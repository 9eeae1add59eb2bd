"""The page meets a recipe's folder."""

from ithaca.engine.config.load import load_recipe
from ithaca.engine.training.recipe_folder import write_recipe
from tests.tools.ui.helpers import make_run, write_lock

STAGES = "stages=[{name: a, train.steps: 5}, {name: b, train.steps: 10}, {name: c, slurm.nodes: 2}]"


def test_a_submitted_recipe_counts_its_stages_steps_and_all_of_its_jobs_stop(api, slurm):
    recipe = api.root / "sweep/one/recipe"
    write_recipe(load_recipe("tiny", [f"run.dir={recipe}", STAGES]))
    (recipe / "slurm").mkdir()
    for name in "01", "02":
        (recipe / f"slurm/train-{name}.sbatch").touch()
    write_lock(make_run(recipe / "a", 5, 5), age_s=9, name="process 1 on n1, Slurm job 7", released=True)
    write_lock(make_run(recipe / "b", 3, saved=0), name="process 2 on n1, Slurm job 7")
    slurm.queue = (
        f"8|PENDING|Dependency|{recipe}/slurm/train-02.sbatch\n7|RUNNING|None|{recipe}/slurm/train-01.sbatch\n"
    )
    assert [(run["name"][10:], run["state"], run["step"], run["steps"]) for run in api.get("runs")["runs"]] == [
        ("recipe", "running", 8, 25),
        ("recipe/a", "finished", 5, 5),
        ("recipe/b", "running", 3, 10),
    ]
    assert api.get("curves", name="sweep/one/recipe")["loss"][0] == list(range(1, 9))
    assert "its recipe, sweep/one/recipe" in api.post("stop", 400, name="sweep/one/recipe/b")["error"]
    api.post("stop", name="sweep/one/recipe")
    assert slurm.commands == ["scancel 8", "scontrol update JobId=7 Requeue=0", "scancel --signal=USR1 7"]


def test_a_layout_that_is_picked_for_a_stage_stays_when_an_earlier_one_is_picked(api):
    def pick(stage, layout):
        rows = api.post("search", choices=choices, stage=stage)["layouts"]
        choices["overrides"] = next(row["overrides"] for row in rows if row["layout"] == layout)

    choices = {"preset": "tiny", "overrides": "'stages=[{name: a}, {name: b}]'"}
    pick("b", "dp2")
    pick("a", "tp2")
    assert [stage["layout"] for stage in api.post("plan", choices=choices)["stages"]] == ["tp2", "dp2"]
