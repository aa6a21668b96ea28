"""The workloads that sweep.py times.

The kernels were not tuned for these sizes. Most lengths are just past a page boundary.
"""

import json
from collections.abc import Iterator
from pathlib import Path

PRESET_DIRECTORY = Path(__file__).parents[1] / "deploy" / "models"
# The smallest possible call. Its time is an interface's fixed cost per call, or floor.
SMALLEST_WORKLOAD = "decode-short,cached=0,q_heads=1,kv_heads=1,dim=16"

# Maps a layer's field in a model file to the workload setting for it.
_SETTING_NAMES = {"qk_dim": "dim"} | {
    name: name
    for name in ("q_heads", "kv_heads", "v_dim", "window", "chunk", "softcap", "sinks_per_step")
}
# These run once for each KV cache type. The keys here and below are titles.
_PER_TYPE_WORKLOADS = {
    "many short decodes": "decode-batch,sequences=256,cached=65",
    "long decodes": "decode-batch,sequences=9,cached=3073",
    "prefill": "prefill-2k,new=257",
    "append": "prefill-2k,call=append,cached=65,new=1025",
}
_FEATURE_WORKLOADS = {
    "append one token": "decode-batch,call=append,sequences=1,cached=129",
    "append to 61 sequences": "decode-batch,call=append,sequences=61,cached=129",
    "stateless, 16 tokens": "prefill-2k,call=stateless,new=16",
    "stateless, 3 rows of 257": "prefill-2k,call=stateless,sequences=3,new=257",
    "stateless, bool mask": "prefill-2k,call=stateless,new=769,mask=bool",
    "stateless, additive mask": "prefill-2k,call=stateless,new=769,mask=bf16",
    "stateless, one query": "decode-batch,call=stateless,sequences=5,cached=1025",
    "ragged prefill": "prefill-chunk,sequences=7,cached=321,new=65,ragged=1",
    "one long among short": "decode-batch,sequences=33,cached=129,first_cached=20033",
    "speculation tree": "decode-batch,sequences=5,cached=2049,new=15,tree=1",
    "shared prefix": "shared-prefix,sequences=11,cached=3138,shared=3073",
    "ALiBi": "prefill-2k,new=769,alibi=1",
    "chunks": "prefill-2k,new=1025,chunk=512",
    "heads of 80, no groups": "prefill-2k,new=769,kv_heads=32,dim=80",
    "71 heads on one": "decode-batch,sequences=13,cached=2049,q_heads=71,kv_heads=1,dim=64",
    "9 heads on 3": "decode-batch,sequences=1,cached=1025,q_heads=9,kv_heads=3,dim=64",
}


def _generate_preset_workloads() -> Iterator[tuple[str, str]]:
    """Yields a title and a workload, four times for each layer of each preset model."""
    for path in sorted(PRESET_DIRECTORY.glob("*.json")):
        for layer in json.loads(path.read_text())["layers"]:
            name = path.stem + (" window" if "window" in layer else "")
            base = "mla-16" if layer.get("v_from_k") else "decode-batch"
            for field, setting in _SETTING_NAMES.items():
                base += f",{setting}={int(layer[field])}" if field in layer else ""
            # Scale the prefill so that its cost is about the same for every preset.
            new_tokens = 64 * (2**20 // (layer["q_heads"] * layer["qk_dim"]) // 64) + 1
            cached = min(3073, 2 * layer.get("window", 4096) + 1)
            yield f"{name}, small decode", f"{base},sequences=1,cached=129"
            yield f"{name}, ragged decode", f"{base},sequences=5,cached={cached},ragged=1"
            yield f"{name}, small prefill", f"{base},sequences=1,cached=0,new=19"
            yield (
                f"{name}, large prefill",
                f"{base},sequences=1,cached=1025,new={max(new_tokens, 33)}",
            )


def list_sweep_workloads() -> dict[str, str]:
    """Maps each distinct workload to its first title."""
    per_type_workloads = [
        (f"{kv_type} {title}", f"{workload},type={kv_type}")
        for kv_type in ("f32", "f16", "bf16", "fp8", "int8", "int4")
        for title, workload in _PER_TYPE_WORKLOADS.items()
    ]
    titles: dict[str, str] = {}
    for title, workload in [
        *_generate_preset_workloads(),
        *per_type_workloads,
        *_FEATURE_WORKLOADS.items(),
    ]:
        titles.setdefault(workload, title)
    return titles
