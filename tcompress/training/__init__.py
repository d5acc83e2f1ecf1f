"""Fine-tuning and evaluation, in one process or several."""

from .evaluation import Accuracy, Score, evaluate, score
from .loop import Epoch, finetune

__all__ = ["Accuracy", "Epoch", "Score", "evaluate", "finetune", "score"]
