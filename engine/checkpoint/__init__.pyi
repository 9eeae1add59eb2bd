from .reader import Checkpoint as Checkpoint
from .reader import open_checkpoint as open_checkpoint
from .store import CheckpointStore as CheckpointStore
