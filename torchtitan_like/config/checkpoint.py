"""`[checkpoint]`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from torchtitan_like.config.section import Section, UserPath


class Checkpoint(Section):
    """Saving and resuming. A run resumes from its newest good checkpoint by itself."""

    enable: bool = True
    """Save checkpoints."""
    folder: UserPath = "checkpoint"
    """A folder under the dump folder, an absolute path or an fsspec URL. All hosts must share it."""
    run_id: str | None = None
    """Needed only to resume from a new dump folder with changed settings: the id of the run in `folder`."""
    interval: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    interval_minutes: PositiveFloat | None = None
    """Also save when this many minutes have passed since the last save."""
    memory_interval: PositiveInt | None = None
    """Steps between copies of the state in host memory, from which a restart resumes. Unset: no copies."""
    memory_folder: UserPath = "/dev/shm"
    """Where each host keeps the copies of `memory_interval`. It should be a file system in that host's memory."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
    """`async` copies the state to host memory, and writes it in the background. Pinned memory is faster on a GPU."""
    max_failed_saves: PositiveInt = 3
    """End the run when more than this many saves fail in a row."""
    keep_latest_k: NonNegativeInt = 10
    """Keep this many of the newest checkpoints, and delete older ones. 0 keeps all."""
    keep_every: PositiveInt | None = None
    """Also keep every checkpoint whose step is a multiple of this."""
    keep_best: bool = False
    """Also save whenever `val_loss` reaches a new low, and keep the best of those checkpoints."""
    last_save_model_only: bool = False
    """Save only the weights at the last step. The run cannot then be extended from that step."""
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of the weights under `last_save_model_only`."""
    load_step: Annotated[int, Field(ge=-1)] = -1
    """Resume from this step, and set later checkpoints aside. It acts only once. -1 takes the newest checkpoint."""
    exclude_from_loading: list[Literal["optimizer", "lr_scheduler", "dataloader"]] = Field(default_factory=list)
    """Parts of the state to reset, instead of loading them, when the run resumes. It acts only once."""
    initial_load_path: UserPath | None = None
    """Another run or checkpoint to start from. Once this run has saved, it resumes from its own checkpoints."""
    initial_load_model_only: bool = True
    """Take only the weights from `initial_load_path`; false also takes its step, optimizer and data position."""
    initial_load_in_hf: bool = False
    """`initial_load_path` is a Hugging Face folder or hub id."""
    initial_fresh: list[str] = Field(default_factory=list)
    """Patterns of parameters to initialise anew, and not load from `initial_load_path`: `encoder`, `layers.*.wq`."""
    initial_new_tokenizer: bool = False
    """Give the weights of `initial_load_path` the different tokenizer in `model.tokenizer`. Each new token's embedding
    starts as the mean of those of the old tokens that spell it."""
    initial_encoder: UserPath | None = None
    """A ViT's folder or hub id, from which the image encoder of `model.name = "vision"` starts."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.export_dtype != "float32" and not self.last_save_model_only:
            raise ValueError("export_dtype needs last_save_model_only = true; or convert later with `export --dtype`")
        if self.memory_folder != "/dev/shm" and self.memory_interval is None:
            raise ValueError("memory_folder needs memory_interval")
        if self.initial_load_in_hf and not self.initial_load_model_only:
            raise ValueError("a Hugging Face model has only weights; leave initial_load_model_only = true")
        for key in ("initial_fresh", "initial_new_tokenizer"):
            if getattr(self, key) and not self.initial_load_model_only:
                raise ValueError(f"{key} is for a start from weights alone; leave initial_load_model_only = true")
        return self
