"""What the ranks of `ithaca train` run. Under `ithaca keep`, which replaces bad nodes, a health check comes first."""

from ..config.recipe import Recipe
from ..config.schema import Config
from ..config.stages import naming
from ..job.job import Job
from ..job.nccl import ranks_per_gpu
from ..job.report import show
from ..job.status import is_kept
from ..job.team import Team
from ..runtime.setup import cluster_of
from ..training.hooks import Hooks
from ..training.loop import steps, train
from ..training.recipe_folder import restore_finished_stages, write_recipe
from ..training.state import open_run
from .health import check_health
from .stages import check_recipe, check_starts_at_an_end


def check_and_train(config: Config, job: Job) -> None:
    if is_kept():
        with job.long_phase("starting"):
            check_health(job)
    train(config, job)


def train_stage(config: Config, job: Job, recipe: Recipe, name: str, is_first: bool) -> None:
    """Trains one stage of a recipe. The ranks of a command's first stage check the whole recipe."""
    team = Team(job.host_group)
    with job.long_phase("starting"):
        if is_kept():
            check_health(job)
        if is_first:
            cluster = cluster_of(job, ranks_per_gpu(job, config.run.share_gpus))
            team.lead(lambda: check_recipe(recipe, name, cluster))
    if job.rank == 0:
        show(recipe.title(name))
    with naming(name):
        if not is_first:
            team.lead(lambda: check_starts_at_an_end(config))
        with open_run(config, job, Hooks()) as run:
            if is_first:  # Only a start that holds its stage's lock may say what the recipe is.
                team.lead(lambda: write_recipe(recipe))
                team.lead(lambda: restore_finished_stages(recipe, name))
            for _ in steps(run):
                pass
