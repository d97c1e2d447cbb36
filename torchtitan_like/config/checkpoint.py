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
    """The id of the run in `folder`, to go on with it under other settings from a dump folder that is not its own."""
    interval: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    interval_minutes: PositiveFloat | None = None
    """Also save when so long has passed since the last save."""
    memory_interval: PositiveInt | None = None
    """Steps between copies of the state in host memory, from which a restart resumes. Unset: no copies."""
    memory_folder: UserPath = "/dev/shm"
    """Where each host keeps those copies: a file system in its own memory."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
    """`async` copies the state to host memory and writes it while training goes on; pinning speeds a GPU's copy."""
    max_failed_saves: PositiveInt = 3
    """After so many failed saves in a row, the next is the last try: if it fails too, the run ends."""
    keep_latest_k: NonNegativeInt = 10
    """Delete all but so many of the newest checkpoints; 0 keeps all. Like the next two, it is kept on resume."""
    keep_every: PositiveInt | None = None
    """Also keep every checkpoint whose step is a multiple of this."""
    keep_best: bool = False
    """Also save after each validation with the lowest `val_loss` so far, and keep the latest of those."""
    last_save_model_only: bool = False
    """Save only the weights at the last step. The run cannot then be extended from that step."""
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of the weights under `last_save_model_only`."""
    load_step: Annotated[int, Field(ge=-1)] = -1
    """Go back to this step, once, and set later checkpoints aside; -1 takes the newest."""
    exclude_from_loading: list[Literal["optimizer", "lr_scheduler", "dataloader"]] = Field(default_factory=list)
    """Parts that start afresh at the next resume, once."""
    initial_load_path: UserPath | None = None
    """A run or checkpoint that this run starts from, while it has no checkpoint of its own."""
    initial_load_model_only: bool = True
    """Take only the weights from `initial_load_path`; false also takes its step, optimizer and data position."""
    initial_load_in_hf: bool = False
    """`initial_load_path` is a Hugging Face folder or hub id."""
    initial_fresh: list[str] = Field(default_factory=list)
    """Parameters that start anew while the rest come from `initial_load_path`, by pattern: `encoder`, `layers.*.wq`."""
    initial_new_tokenizer: bool = False
    """`model.tokenizer` is not that of `initial_load_path`. Each embedding starts as the mean of its old pieces."""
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
