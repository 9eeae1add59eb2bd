"""The checkpoint that a stage will end with, so that the next is checked before either has trained."""

from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint
from ..config.schema import Config
from ..data import Samples
from ..storage.locations import locate
from ..training.resume import SavedState
from ..weights.model_record import ModelRecord


class PlannedCheckpoint(Checkpoint):
    """It has the config, the model's record and the position in the data, and no values."""

    def __init__(self, config: Config, samples: Samples, consumed: int, record: ModelRecord) -> None:
        self.path, self.step = locate(config.final_checkpoint), config.train.steps
        self.config, self._record = config.model_dump(mode="json"), record
        self.shapes = {f"weights/{name}": shape for name, shape in config.trained_shapes().items()}
        self.state = SavedState(
            dtype=config.train.dtype,
            updates=self.step,
            recent_norms=[],
            skipped_in_a_row=0,
            data=samples.state(max(consumed, samples.first), anchors={}),  # Finding them would pack all of the data.
            model=record.model_dump(mode="json"),
        ).model_dump()

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._record.tokenizer_files

    def load(self, pieces: dict[str, Piece]) -> None:
        assert not pieces, f"{self.path} does not exist yet"
