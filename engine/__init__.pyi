from .config.load import config_from_dict as config_from_dict
from .config.load import load_config as load_config
from .config.schema import Config as Config
from .job.job import Job as Job
from .training.loop import train as train
from .training.run import Run as Run
