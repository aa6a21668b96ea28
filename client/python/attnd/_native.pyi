from typing import TypeAlias

RawView: TypeAlias = tuple[int, int, int, int, int, int, int]
RawLayer: TypeAlias = tuple[
    int,
    int,
    int,
    int | None,
    float | None,
    int | None,
    int | None,
    float | None,
    list[float],
    list[float],
    bool,
    int | None,
    str | None,
    str | None,
    bool,
]
RawBatch: TypeAlias = tuple[int, int, RawView]
RawLayout: TypeAlias = tuple[list[int], list[tuple[int, int]], list[int], int]
RawRules: TypeAlias = tuple[
    bool,
    int,
    int,
    RawBatch | None,
    list[int],
    list[int],
    float | None,
    float | None,
    list[float],
    list[float],
]

def parse_type(name: str, /) -> int: ...
def type_name(code: int, /) -> str: ...
def alibi_slopes(q_heads: int, /) -> list[float]: ...
def connect(address: str, timeout_ms: int, token: str, tls: list[str], /) -> Client: ...

class Sequence:
    def handle(self) -> str: ...
    def length(self, layer: int, /) -> int: ...
    def min_truncate(self) -> int: ...
    def fork(self) -> Sequence: ...
    def truncate(self, length: int, /) -> None: ...
    def keep_path(self, nodes: list[int], /) -> None: ...
    def reserve(self, tokens: int, /) -> None: ...
    def release(self) -> None: ...
    def detach(self) -> str: ...

class Model:
    def describe(self) -> tuple[str, list[RawLayer], str]: ...
    def open_sequence(self) -> Sequence: ...
    def adopt(self, handle: str, /) -> Sequence: ...
    def free_tokens(self) -> int: ...
    def step(
        self,
        prefill: bool,
        at_end: bool,
        layer: int,
        sequences: list[Sequence],
        counts: list[int],
        tensors: list[RawView | None],
        lse: int,
        layouts: list[RawLayout],
        sinks: list[float],
        omit_sink: bool,
        /,
    ) -> None: ...

class Client:
    def describe(
        self,
    ) -> tuple[str, str, str, str, int, int, float, int, int, int, int, int, int]: ...
    def create_model(
        self, name: str, layers: list[RawLayer], kv_type: str, fingerprint: str, rewind: int, /
    ) -> Model: ...
    def attention(
        self, q: RawBatch, k: RawBatch, v: RawBatch, out: RawView, lse: int, rules: RawRules, /
    ) -> None: ...
    def get_model(self, name: str, /) -> Model: ...
    def delete_model(self, name: str, /) -> None: ...
