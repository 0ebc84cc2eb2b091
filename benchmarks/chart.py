"""The README's chart: a panel for each workload, and in it a bar for each setup."""

from benchmarks.markdown import duration, ratio
from benchmarks.setups import CONTROL, DEFAULT, PLAIN, STRICT
from benchmarks.timing import median_ratio, median_time

COLOURS = {DEFAULT: "#0b6e99", STRICT: "#6db6d6"}
NAMES = {
    DEFAULT: "safetensorops",
    STRICT: "safetensorops, strict",
    "wrapt": "empty wrapt wrapper",
    "function mode": "empty TorchFunctionMode",
    "dispatch mode": "empty TorchDispatchMode",
}
COLUMNS = 3


def draw(samples, caption, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 4.8), layout="constrained", facecolor="white")
    panels = figure.subplots(len(samples) // COLUMNS, COLUMNS, sharey=True, sharex="row")
    for panel, (label, by_setup) in zip(panels.flat, samples.items(), strict=True):
        plain = by_setup[PLAIN]
        ratios = {name: median_ratio(times, plain) for name, times in by_setup.items() if name not in (PLAIN, CONTROL)}
        bars = panel.barh(
            [NAMES.get(name, name) for name in ratios],
            list(ratios.values()),
            color=[COLOURS.get(name, "#c4c4c4") for name in ratios],
        )
        panel.bar_label(bars, [ratio(value) for value in ratios.values()], padding=3, fontsize=9)
        panel.axvline(1, color="#333333", linewidth=0.8, linestyle=":")
        panel.set_title(f"{label.replace('`', '')}, {duration(median_time(plain))}", loc="left", fontsize=9.5)
        panel.margins(x=0.18)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.suptitle("Time as a multiple of plain torch's (dotted line); shorter is better", fontweight="bold")
    figure.supxlabel(f"Median of the rounds; {caption}", fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)
