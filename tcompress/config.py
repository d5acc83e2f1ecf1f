"""One schema for keywords, flags and YAML."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from .plan import Plan, Ranks
from .schema import Lowercase, OneOrMany, Schema

Method = Literal["auto", "cp", "tucker", "tt", "svd", "spatial"]
Runtime = Literal["torch", "onnxruntime"]
BUDGETS = ("params", "macs", "latency")


def _factor(value: Any) -> float:
    try:
        factor = float(str(value).strip().lower().removesuffix("x").removesuffix("×"))
    except ValueError:
        raise ValueError(f"a budget is a reduction factor such as 4 or 4x; got {value!r}") from None
    if not factor > 1:
        raise ValueError(f"a budget is a reduction factor above 1 (4x keeps a quarter); got {value!r}")
    return factor


def _sizes(value: Any) -> Any:
    return str(value).lower().replace("x", " ").replace(",", " ").split() if isinstance(value, str | int) else value


def _for_all(ranks: Any) -> Any:
    return {"*": ranks} if isinstance(ranks, int | tuple | list) else ranks


Factor = Annotated[float, BeforeValidator(_factor)]
Names = Annotated[list[str], OneOrMany]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
Seed = Annotated[int, Field(ge=0, lt=1 << 62)]


class Compression(Schema):
    method: Annotated[Method, Lowercase] = "auto"
    params: Factor | None = None
    macs: Factor | None = None
    latency: Factor | None = None
    runtime: Annotated[Runtime, Lowercase] = "torch"
    latency_batch: PositiveInt | None = None
    threads: PositiveInt | None = None
    max_drop: Annotated[float, Field(gt=0, lt=100)] | None = None
    ranks: Annotated[dict[str, Ranks] | Literal["vbmf"] | None, Lowercase, BeforeValidator(_for_all)] = None
    include: Names | None = None
    exclude: Names | None = None
    plan: Plan | Location | None = None
    effort: Annotated[Literal["default", "high"], Lowercase] = "default"

    @property
    def budgets(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in BUDGETS if getattr(self, name)}

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> "Compression":
        chosen = bool(self.budgets or self.max_drop)
        if self.plan is not None and (chosen or self.ranks or self.include or self.exclude):
            raise ValueError("a plan fixes every layer, so it takes no budget, max_drop, ranks, include or exclude")
        if self.ranks == "vbmf" and chosen:
            raise ValueError("vbmf chooses every rank itself, so it takes no budget or max_drop")
        return self


class Training(Schema):
    epochs: PositiveInt = 5
    lr: PositiveFloat | None = None
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    distill: Annotated[float, Field(ge=0, le=1)] | None = None
    augment: bool = True
    amp: bool | None = None
    channels_last: bool = True
    clip: Annotated[float, Field(ge=0)] = 5.0
    accumulate: PositiveInt = 1
    compile: bool = False
    holdout: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    batch_size: PositiveInt = 64


class Preprocessing(Schema):
    """How an image becomes an input; for other models, only the shape of one sample."""

    input_size: Annotated[tuple[Annotated[int, Field(ge=1, le=1 << 20)], ...], BeforeValidator(_sizes)] = (3, 224, 224)
    mean: Annotated[tuple[float, ...], BeforeValidator(_sizes)] = (0.485, 0.456, 0.406)
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_sizes)] = (0.229, 0.224, 0.225)
    crop: Annotated[float, Field(ge=0.1, le=1)] = 0.875
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest"], Lowercase] = "bilinear"
    classes: list[str] | None = None


class Stage(Schema):
    compress: Compression | None = None
    finetune: Training | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_key_means_defaults(cls, given: Any) -> Any:
        bare = [key for key in ("compress", "finetune") if isinstance(given, dict) and given.get(key, 0) is None]
        return {**given, **{key: {} for key in bare}} if bare else given


class Seeded(Schema):
    seed: Seed = 0


class Experiment(Stage, Seeded):
    model: str
    weights: str | None = None
    num_classes: PositiveInt | None = None
    preprocessing: Preprocessing = Preprocessing()
    data: str | None = None
    eval_data: str | None = None
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    teacher: str | None = None
    adapt: Training | None = None
    stages: Annotated[list[Stage], Field(max_length=100)] = []
    export: Annotated[list[Annotated[Literal["onnx", "pt2"], Lowercase]], OneOrMany] = []
    output: Location | None = None
    device: Annotated[str, Lowercase] = "auto"

    @property
    def all_stages(self) -> list[Stage]:
        return self.stages or [Stage.model_construct(compress=self.compress, finetune=self.finetune)]

    @model_validator(mode="after")
    def _has_work(self) -> "Experiment":
        if self.stages and (self.compress or self.finetune):
            raise ValueError("give either `stages`, or `compress` and `finetune`")
        if not self.data and (self.adapt or any(stage.finetune for stage in self.all_stages)):
            raise ValueError("fine-tuning needs `data` (--data)")
        return self
