"""Named starting points. A preset holds choices only; defaults.py supplies the values that suit them."""

PRESETS: dict[str, dict[str, object]] = {
    "tiny-kuhn": {},
    "smol-kuhn": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
}
