"""Settings: defaults, then a TOML file, then `STREAMER_<SECTION>__<KEY>` variables."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from streamer.errors import Stop
from streamer.records.events import MAX_AD_CHARS

Share = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["auto", "float32", "bfloat16"]
PolicyName = Literal["bandit", "knn", "bm25", "random", "static", "none"]
Reward = Literal["continuous", "discrete"]
InputField = Literal["event_id", "query", "title", "description", "keywords", "ad_id", "url", "locale", "metadata"]

_WHOLE_TABLE = re.compile(r"STREAMER_[A-Z]+(__PROPERTIES|__FIELDS|__EXTRA_BODY)?", re.IGNORECASE)
# The delivery guarantees rest on these.
_RESERVED_PROPERTIES = {
    "acks",
    "auto.offset.reset",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.protocol",
    "isolation.level",
    "partition.assignment.strategy",
    "partitioner",
    "transactional.id",
}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _dotted(table: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = parent + (key if "." in key or key == "log_level" else key.replace("_", "."))
        if isinstance(value, Mapping):
            yield from _dotted(value, name + ".")
        elif isinstance(value, SecretStr):
            yield name, value.get_secret_value()
        else:
            yield name, str(value).lower() if isinstance(value, bool) else str(value)


class KafkaSettings(Section):
    bootstrap_servers: str = Field("127.0.0.1:9092", min_length=1)
    prefix: str = Field("", pattern=r"^[A-Za-z0-9._-]*$", max_length=128)
    delivery: Literal["exactly-once", "at-least-once"] = "exactly-once"
    partitions: PositiveInt = 6
    replication_factor: PositiveInt | None = None
    connect_seconds: PositiveFloat = 30
    properties: dict[str, SecretStr] = {}

    @field_validator("properties", mode="before")
    @classmethod
    def _as_librdkafka_spells_them(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        properties = dict(_dotted(table))
        if reserved := sorted(_RESERVED_PROPERTIES & properties.keys()):
            raise ValueError(f"the worker sets {', '.join(reserved)} itself; remove it")
        return properties


class InputSettings(Section):
    topic: str | None = Field(None, pattern=r"^[A-Za-z0-9._-]+$")
    fields: dict[InputField, str] = {}


class LlmSettings(Section):
    backend: Literal["openai", "local"] = "openai"
    model: str | None = Field(None, min_length=1)
    base_url: HttpUrl | None = Field(None, repr=False)
    concurrency: int = Field(32, ge=1, le=4096)
    timeout_seconds: PositiveFloat = 60
    max_tokens: PositiveInt = 512
    answer_attempts: PositiveInt = 3
    reasoning_effort: str = Field("none", pattern=r"^[a-z]+$")
    extra_body: dict[str, JsonValue] = Field({}, repr=False)
    precision: Precision = "auto"

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_request_readable(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted({"model", "messages", "stream"} & fields.keys()):
            raise ValueError(f"the worker sets {', '.join(reserved)} itself; remove it")
        return fields

    @property
    def model_name(self) -> str:
        return self.model or {"openai": "gpt-6-luna", "local": "HuggingFaceTB/SmolLM2-135M-Instruct"}[self.backend]


class PromptSettings(Section):
    """Whatever is left unset comes from the back end's own wording."""

    instruction: str | None = None
    demonstration: str | None = None
    question: str | None = None
    relevant_word: str | None = Field(None, pattern=r"^\w[\w -]*$")
    irrelevant_word: str | None = Field(None, pattern=r"^\w[\w -]*$")
    max_chars: int | None = Field(None, ge=20, le=MAX_AD_CHARS)
    max_demonstration_chars: int | None = Field(None, ge=20, le=MAX_AD_CHARS)

    @field_validator("demonstration", "question")
    @classmethod
    def _has_its_placeholders(cls, template: str | None, info: ValidationInfo) -> str | None:
        needed = ["{query}", "{ad}"] + ["{label}"] * (info.field_name == "demonstration")
        if template is not None and (missing := [name for name in needed if name not in template]):
            raise ValueError(f"the template must contain {' and '.join(missing)}")
        return template


class EmbedderSettings(Section):
    model: str = Field("sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    pooling: Literal["auto", "mean", "cls", "last"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    query_prefix: str = ""
    ad_prefix: str = ""
    max_tokens: int = Field(128, ge=8, le=8192)
    precision: Precision | Literal["int8"] = "auto"
    cache_size: PositiveInt = 50_000


class SelectionSettings(Section):
    policy: PolicyName = "bandit"
    per_label: int = Field(3, ge=1, le=16)
    shortlist: int = Field(16, ge=1, le=256)
    min_pool_per_label: NonNegativeInt | None = None
    seed: int = 0

    @property
    def neighbours(self) -> int:
        return max(self.shortlist, self.per_label)

    @property
    def needed_per_label(self) -> int:
        if self.min_pool_per_label is not None:
            return self.min_pool_per_label
        return 0 if self.policy == "none" else self.per_label


class BanditSettings(Section):
    fit: Literal["joint", "block"] = "joint"
    reward: Reward = "continuous"
    alpha: NonNegativeFloat = 0.2
    explore_share: Share = 0.2
    similarity_prior: NonNegativeFloat = 0.1
    lambda_state: PositiveFloat = 100
    lambda_action: PositiveFloat = 100
    lambda_mutual: PositiveFloat = 100
    lambda_scalars: PositiveFloat = 0.3
    pool_wide: bool = False


class CalibrationSettings(Section):
    enabled: bool = True
    threshold: float = Field(0.5, gt=0, lt=1)
    min_labels: int = Field(100, ge=20)
    window: int = Field(5_000, ge=100, le=100_000)


class RehearsalSettings(Section):
    labels: NonNegativeInt = 500


class SkipSettings(Section):
    expert_pairs: bool = True
    cache_seconds: NonNegativeFloat = 3_600
    cache_size: PositiveInt = 100_000
    error_rate: float | None = Field(None, gt=0, lt=0.5)
    check_share: Share = 0.05


class ControlSettings(Section):
    share: float = Field(0.05, ge=0, le=0.5)


class ReviewSettings(Section):
    uncertain_per_hour: NonNegativeInt = 60
    audit_share: Share = 0.001


class BudgetSettings(Section):
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    prompt_price: NonNegativeFloat = 0
    cached_prompt_price: NonNegativeFloat | None = None
    completion_price: NonNegativeFloat = 0
    spend_per_day: PositiveFloat | None = None

    @field_validator("spend_per_day")
    @classmethod
    def _has_prices(cls, limit: float | None, info: ValidationInfo) -> float | None:
        if limit and not info.data.get("prompt_price"):
            raise ValueError("set budget.prompt_price and budget.completion_price too, per million tokens")
        return limit


class WorkerSettings(Section):
    max_buffered: PositiveInt = 4_096
    max_failure_share: Share | None = None
    join_window_days: PositiveFloat = 7
    shutdown_seconds: PositiveFloat = 25
    stuck_seconds: PositiveFloat = 300


class StateSettings(Section):
    dir: Path = Path("streamer-state")
    checkpoint_seconds: PositiveFloat = 30


class MetricsSettings(Section):
    host: str = "127.0.0.1"
    port: int = Field(9464, ge=0, le=65535)


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "text"] = "auto"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STREAMER_", env_nested_delimiter="__", frozen=True)

    kafka: KafkaSettings = KafkaSettings()
    input: InputSettings = InputSettings()
    llm: LlmSettings = LlmSettings()
    prompt: PromptSettings = PromptSettings()
    embedder: EmbedderSettings = EmbedderSettings()
    selection: SelectionSettings = SelectionSettings()
    bandit: BanditSettings = BanditSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    rehearsal: RehearsalSettings = RehearsalSettings()
    skip: SkipSettings = SkipSettings()
    control: ControlSettings = ControlSettings()
    review: ReviewSettings = ReviewSettings()
    budget: BudgetSettings = BudgetSettings()
    worker: WorkerSettings = WorkerSettings()
    state: StateSettings = StateSettings()
    metrics: MetricsSettings = MetricsSettings()
    log: LogSettings = LogSettings()

    @property
    def outcomes_wanted(self) -> int:
        """How many a rehearsal makes up. The calibrator would not use more than its window."""
        return min(self.rehearsal.labels, self.calibration.window)

    @property
    def rehearsal_calls(self) -> int:
        """At most. Only the bandit and the calibrator learn from them."""
        return self.outcomes_wanted if self.calibration.enabled or self.selection.policy == "bandit" else 0

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """A copy with other values for some keys. None leaves a key as it is."""
        changed = {}
        for name, keys in sections.items():
            if name not in type(self).model_fields or not isinstance(keys, Mapping):
                raise Stop(f"{name}: no such section. Choose from {', '.join(type(self).model_fields)}.")
            section = getattr(self, name)
            given = {key: getattr(section, key) for key in section.model_fields_set}
            try:
                changed[name] = type(section)(**given | {k: value for k, value in keys.items() if value is not None})
            except ValidationError as error:
                raise Stop("\n".join(_explain({**p, "loc": (name, *p["loc"])}) for p in error.errors())) from None
        return self.model_copy(update=changed)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def read_tables(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Stop(f"cannot read {path} as UTF-8 TOML: {error}") from None


def load_settings(path: Path | None = None) -> Settings:
    for variable in os.environ:
        section, nested, _ = variable.lower().removeprefix("streamer_").partition("__")
        if variable.upper().startswith("STREAMER_") and nested and section not in Settings.model_fields:
            raise Stop(f"{variable}: no such section. Choose from {', '.join(Settings.model_fields)}.")
        if variable.upper().startswith("STREAMER_LLM__EXTRA_BODY__"):  # its value would be sent as text
            raise Stop(
                f'{variable}: give all fields as one JSON object, as in STREAMER_LLM__EXTRA_BODY={{"top_k": 5}}.'
            )
    try:
        return Settings(**read_tables(path) if path else {})
    except ValidationError as error:
        raise Stop("\n".join(map(_explain, error.errors()))) from None
    except SettingsError as error:
        whole = [name for name in os.environ if _WHOLE_TABLE.fullmatch(name)]
        raise Stop(f"{', '.join(whole) or error}: give a JSON object, or set one key as NAME__KEY.") from None


def _explain(problem: Mapping[str, Any]) -> str:
    """Names the setting, and never its value, which may be a secret."""
    place = [str(part) for part in problem["loc"] if part != "[key]"]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        parent: Any = Settings.model_fields[place[0]].annotation if len(place) > 1 else Settings
        message = f"no such setting. Choose from {', '.join(parent.model_fields)}"
    return f"{'.'.join(place)} (STREAMER_{'__'.join(place).upper()}): {message}"
