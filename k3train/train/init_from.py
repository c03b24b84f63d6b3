"""`run.init_from`: start from the weights of a folder in the released format, or of another run."""

from dataclasses import asdict, replace
from pathlib import Path

from k3train.config.model import ModelConfig
from k3train.data import TokenStore
from k3train.errors import UserError, require
from k3train.model.pretrained import released_config, released_weights
from k3train.model.released import CONFIG
from k3train.train.checkpoint import open_checkpoint
from k3train.train.saved_tokenizer import released_tokenizer, same_tokens, saved_tokenizer
from k3train.train.saved_weights import saved_config, saved_weights
from k3train.train.trainer import Trainer


def check_initial(folder: Path, config: ModelConfig) -> None:
    """Refuse a folder that does not hold this model. Either of the two may lack the tower or the prediction layer."""
    require(folder.is_dir(), f"run.init_from={folder} is not a folder: name a run, or a model in the released format.")
    found = released_config(folder) if _is_released(folder) else saved_config(open_checkpoint(folder, readers=None))
    settings = {name: value for name, value in asdict(found).items() if value != getattr(config, name)}
    for name in ("init_std", "mtp", "vision"):
        settings.pop(name, None)
    if found.vision.layers and config.vision.layers:
        tower = asdict(found.vision).items() - asdict(config.vision).items()
        settings |= {f"vision.{name}": value for name, value in sorted(tower) if name != "clips"}
    if found.mixers == replace(config, layers=found.layers).mixers:  # two patterns may spell the same layers
        settings.pop("pattern", None)
    needed = " ".join(f"model.{name}={value}" for name, value in settings.items())
    require(not needed, f"run.init_from={folder} holds another model than the recipe's. To train it, add: {needed}")


def check_tokens(folder: Path, store: TokenStore) -> None:
    """Refuse data whose ids mean other text than they did to this model. A model with no tokeniser takes any."""
    try:
        saved = (
            released_tokenizer(folder)
            if _is_released(folder)
            else saved_tokenizer(open_checkpoint(folder, readers=None))
        )
    except UserError:  # a checkpoint with no copy of its tokeniser, whose store is gone
        return
    if saved and not same_tokens(saved.load().vocabulary, store.vocabulary):
        raise UserError(
            f"The data's tokeniser, {store.manifest['tokenizer']}, is not that of run.init_from={folder}: "
            f"give raw documents, and data.tokenizer={saved.folder if saved.folder.exists() else 'bytes'}."
        )


def load_initial(folder: Path, trainer: Trainer) -> None:
    """Fill this rank's weights and router biases. The optimiser's state, and parts that the folder lacks, stay."""
    world = trainer.mesh.world
    stored = released_weights(folder) if _is_released(folder) else saved_weights(open_checkpoint(folder, readers=world))
    engine = trainer.engine
    absent = ("prediction.",) * (not stored.config.mtp) + ("tower.", "projector.") * (not stored.config.vision.layers)
    parts = {name: (master, engine.bucket_of[name].rows[name].start) for name, master in engine.masters.items()}
    for name, (part, row) in (parts | {f"{name}.bias": (moe.bias, 0) for name, moe in trainer.moes.items()}).items():
        if not name.startswith(absent):
            stored.fill(part, name, row * part.shape[1:].numel())
    engine.refresh_weights()


def _is_released(folder: Path) -> bool:
    return (folder / CONFIG).exists()
