from .errors import Failure as Failure
from .errors import Refusal as Refusal
from .layout import Layout as Layout
from .manager import ProcessGroupManager as ProcessGroupManager
