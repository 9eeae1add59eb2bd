from .reader import Checkpoint as Checkpoint
from .reader import glance_at as glance_at
from .reader import open_checkpoint as open_checkpoint
from .store import CheckpointStore as CheckpointStore
from .writer import Record as Record
