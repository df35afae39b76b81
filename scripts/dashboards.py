"""The Grafana dashboards. Run this file to write them to the platform chart."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, piechart, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.piechart import PieChartLegendValues, PieChartType
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).parents[1] / "charts/genk8s/dashboards"
SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

ALL = 'namespace=~"$namespace"'
# A raw string and an escaped pattern: quotes, backslashes and dots in a run's name stay text.
ONE = ALL + ", run=~`${run:regex}`"
BY_RUN = "by (namespace, run)"

Property = model.DynamicConfigValue
Steps = dict[float | None, str]
"""The colour of a value from each bound upwards; None is the lowest."""

GOODPUT: Steps = {None: "red", 0.7: "orange", 0.9: "green"}
PROGRESS_AGE: Steps = {None: "green", 120: "orange", 900: "red"}
CHECKPOINT_AGE: Steps = {None: "green", 1800: "orange", 3600: "red"}


def of_run(metric: str, by: str = "") -> str:
    """A metric of the whole run, which every pod reports alike."""
    return f"max{f' by ({by}) ' if by else ''}({metric}{{{ONE}}})"


def rate(metric: str, selector: str = ONE) -> str:
    return f"rate({metric}{{{selector}}}[$__rate_interval])"


def over_ranks(metric: str) -> dict[str, str]:
    """Summarise a metric in three lines, so that the panel stays readable with any number of ranks."""
    series = f"{metric}{{{ONE}}}"
    return {"highest rank": f"max({series})", "median": f"quantile(0.5, {series})", "lowest rank": f"min({series})"}


def filled(panel: Any, title: str, meaning: str, queries: dict[str, str], instant: bool) -> Any:
    for letter, (legend, expression) in zip("ABCDEFGH", queries.items(), strict=False):
        query = prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(expression).legend_format(legend)
        if isinstance(panel, table.Panel):
            query.format(PromQueryFormat.TABLE)
        panel.with_target(query.instant() if instant else query.range())
    return panel.title(title).description(meaning).datasource(SOURCE)


def thresholds(steps: Steps) -> dashboard.ThresholdsConfig:
    bounds = [model.Threshold(value=bound, color=colour) for bound, colour in steps.items()]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(bounds)


def latest() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def figure(title: str, meaning: str, query: str, unit: str = "short", steps: Steps | None = None) -> Any:
    panel = filled(stat.Panel(), title, meaning, {title: query}, instant=False).span(4).height(4).unit(unit)
    return panel.reduce_options(latest()).thresholds(thresholds(steps or {None: "text"}))


def lines(title: str, meaning: str, queries: dict[str, str], unit: str = "short", span: int = 8) -> Any:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    panel = filled(timeseries.Panel(), title, meaning, queries, instant=False).span(span).height(8).unit(unit)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    return panel.legend(legend.placement(options.LegendPlacement.BOTTOM)).tooltip(tooltip)


def stacked(panel: Any) -> Any:
    return panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(60).min(0)


def device_hours(query: str) -> Any:
    meaning = "All device time so far, over every attempt. A CPU process counts as one device."
    panel = filled(piechart.Panel(), "Where the device-hours went", meaning, {"{{part}}": f"{query} / 3600"}, False)
    legend = piechart.PieChartLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.TABLE)
    legend.placement(options.LegendPlacement.RIGHT).values([PieChartLegendValues.VALUE, PieChartLegendValues.PERCENT])
    panel.pie_type(PieChartType.DONUT).reduce_options(latest()).legend(legend)
    return panel.unit("suffix: h").decimals(2).span(8).height(8)


def label_variable(label: str, selector: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.capitalize()).datasource(SOURCE)
    variable.query(f"label_values(genk8s_world_size{{{selector}}}, {label})").sort(model.VariableSort.ALPHABETICAL_ASC)
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def board(uid: str, title: str) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("genk8s").type(model.DashboardLinkType.DASHBOARDS).tags(["genk8s"])
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["genk8s"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # "All" also matches a laptop's series, which have no namespace.
        .with_variable(label_variable("namespace", "").include_all(True).all_value(".*"))
    )


def each_run(metric: str) -> str:
    return f"max {BY_RUN} ({metric}{{{ALL}}})"


def run_table() -> Any:
    columns: dict[str, tuple[str, str, Steps | None]] = {
        "Step": (each_run("genk8s_step"), "locale", None),
        "Done": (f"{each_run('genk8s_step')} / {each_run('genk8s_planned_steps')}", "percentunit", None),
        "Loss": (each_run("genk8s_loss"), "none", None),
        "Processes": (each_run("genk8s_world_size"), "none", None),
        "Goodput": (each_run("genk8s_goodput_ratio"), "percentunit", GOODPUT),
        "Last progress": (each_run("genk8s_progress_age_seconds"), "s", PROGRESS_AGE),
        "Last checkpoint": (each_run("genk8s_checkpoint_age_seconds"), "s", CHECKPOINT_AGE),
    }
    queries = {name: query for name, (query, _, _) in columns.items()}
    panel = filled(table.Panel(), "Runs", "Every run that has a pod now. A name opens its run.", queries, instant=True)
    for letter, (name, (_, unit, steps)) in zip("ABCDEFGH", columns.items(), strict=False):
        properties = [Property("displayName", name), Property("unit", unit)]
        if steps:
            properties.append(Property("thresholds", thresholds(steps).build()))
            properties.append(Property("custom.cellOptions", {"type": "color-text"}))
        panel.override_by_name(f"Value #{letter}", properties)
    kept = "${datasource:queryparam}&${namespace:queryparam}&${__url_time_range}"
    link = {"title": "Open this run", "url": "/d/genk8s-run?var-run=${__value.raw:percentencode}&" + kept}
    return (
        panel.override_by_name("run", [Property("links", [link])])
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options={"excludeByName": {"Time": True}}))
        .span(24)
        .height(9)
    )


def all_runs() -> dashboard.Dashboard:
    parts = f"max by (namespace, run, part) (genk8s_device_seconds_total{{{ALL}}})"
    restarts = f"sum {BY_RUN} (max by (namespace, run, cause) (genk8s_restarts_total{{{ALL}}}))"
    samples = f"max {BY_RUN} ({rate('genk8s_samples_total', ALL)})"
    goodput = each_run("genk8s_goodput_ratio")
    panels = [
        run_table(),
        lines("Loss", "The mean over the last logging interval.", {"{{run}}": each_run("genk8s_loss")}),
        lines("Samples a second", "Over all ranks of a run.", {"{{run}}": samples}),
        lines("Processes", "The world size of each run.", {"{{run}}": each_run("genk8s_world_size")}).min(0),
        lines("Goodput", "The useful share of a run's device time.", {"{{run}}": goodput}, "percentunit").min(0).max(1),
        lines("Restarts", "Since the run began.", {"{{run}}": restarts}).min(0).decimals(0),
        device_hours(f"sum by (part) ({parts})"),
    ]
    overview = board("genk8s-runs", "genk8s: all runs")
    for panel in panels:
        overview.with_panel(panel)
    return overview


def health() -> list[Any]:
    done = f"{of_run('genk8s_step')} / {of_run('genk8s_planned_steps')}"
    progress_age, checkpoint_age = of_run("genk8s_progress_age_seconds"), of_run("genk8s_checkpoint_age_seconds")
    return [
        figure("Step", "The newest finished step.", of_run("genk8s_step"), "locale"),
        figure("Done", "The share of the planned steps.", done, "percentunit"),
        figure("Processes", "The world size.", of_run("genk8s_world_size")),
        figure(
            "Goodput", "The useful share of all device time.", of_run("genk8s_goodput_ratio"), "percentunit", GOODPUT
        ),
        figure("Last progress", "Since a step, preview or part of an evaluation.", progress_age, "s", PROGRESS_AGE),
        figure("Last checkpoint", "The work that a crash would lose.", checkpoint_age, "s", CHECKPOINT_AGE),
    ]


def training() -> list[Any]:
    skipped = {"{{reason}}": of_run("genk8s_skipped_updates_total", "reason"), "diverged": of_run("genk8s_diverged")}
    failed = {"{{kind}}": of_run("genk8s_evaluation_failures_total", "kind")}
    return [
        lines("Loss", "The mean over the last logging interval.", {"loss": of_run("genk8s_loss")}, span=12),
        lines("Other scalars", "What the family reports.", {"{{name}}": of_run("genk8s_scalar", "name")}, span=12),
        lines("Gradient norm", "Before clipping.", {"norm": of_run("genk8s_gradient_norm")}),
        lines("Learning rate", "As scheduled.", {"rate": of_run("genk8s_learning_rate")}, "sci"),
        lines("Skipped updates", "Gradients that were not finite, or spiked.", skipped).min(0).decimals(0),
        lines("Failed previews and evaluations", "Since the run began.", failed, span=24).min(0).decimals(0).height(5),
    ]


def speed() -> list[Any]:
    phases = {"{{phase}}": f"avg by (phase) ({rate('genk8s_phase_seconds_total')})"}
    own_work = rate("genk8s_phase_seconds_total", f'{ONE}, phase!="communication"')
    busiest = {"rank {{rank}}": f"topk(8, sum by (rank) ({own_work}))"}
    slowest = {"time over the median": of_run("genk8s_slowest_rank_ratio"), "rank": of_run("genk8s_slowest_rank")}
    rank_axis = [Property("custom.axisPlacement", "right"), Property("custom.drawStyle", "points")]
    flops = {"FLOP/s": f"sum(genk8s_flops_per_second{{{ONE}}})"}
    return [
        lines("Samples a second", "Over all ranks.", {"samples": f"max({rate('genk8s_samples_total')})"}).min(0),
        lines("Step time", "Seconds for one update.", over_ranks("genk8s_step_duration_seconds"), "s").min(0),
        stacked(lines("Where a step goes", "The share of wall time, averaged over ranks.", phases, "percentunit")),
        lines("Achieved FLOP/s", "Counted operations, over all ranks.", flops, "flops").min(0),
        lines("Busiest ranks", "The share of time on data and compute. Others wait for these.", busiest, "percentunit"),
        lines("Slowest rank", "Its data and compute time over the median rank's.", slowest).override_by_name(
            "rank", [*rank_axis, Property("decimals", 0)]
        ),
    ]


def gpus() -> list[Any]:
    return [
        lines(title, meaning, over_ranks(metric), unit, span=6).min(0).no_value("No GPU")
        for title, meaning, metric, unit in (
            ("MFU", "Achieved FLOP/s over the device's peak.", "genk8s_mfu_ratio", "percentunit"),
            ("GPU use", "The share of time in which a kernel ran.", "genk8s_gpu_utilization_ratio", "percentunit"),
            ("GPU memory", "Memory that a rank holds.", "genk8s_gpu_memory_bytes", "bytes"),
            ("GPU power", "Power drawn by a rank's device.", "genk8s_gpu_power_watts", "watt"),
        )
    ]


def reliability() -> list[Any]:
    parts = of_run("genk8s_device_seconds_total", "part")
    lost = {"{{part}}": f'max by (part) (genk8s_device_seconds_total{{{ONE}, part!="useful"}})'}
    restarts = {"{{cause}}": of_run("genk8s_restarts_total", "cause")}
    evicted = {"{{defect}}": of_run("genk8s_evicted_nodes", "defect")}
    bandwidth = {"{{transport}}": of_run("genk8s_network_bytes_per_second", "transport")}
    steps = {"trained": of_run("genk8s_step"), "durable": of_run("genk8s_checkpoint_step")}
    times = {"stall": of_run("genk8s_checkpoint_stall_seconds"), "write": of_run("genk8s_checkpoint_duration_seconds")}
    size, failures = of_run("genk8s_checkpoint_size_bytes"), of_run("genk8s_checkpoint_failures_total")
    return [
        device_hours(parts),
        stacked(lines("Device time lost", "All that was not a useful step, since the run began.", lost, "s")),
        stacked(lines("Restarts", "By cause, since the run began.", restarts)).decimals(0),
        lines("Steps trained and durable", "The gap is what a crash would lose.", steps, "locale"),
        lines("Checkpoint time", "How long training waited for the last one, and how long it took.", times, "s").min(0),
        stacked(lines("Nodes put aside", "By defect, in this job. `genk8s status` names them.", evicted)).decimals(0),
        lines("All-reduce bandwidth", "Timed once, at the start.", bandwidth, "Bps").min(0).no_value("One rank"),
        figure("Checkpoint size", "Of the last one.", size, "bytes").height(8),
        figure("Failed checkpoints", "Since the run began.", failures, steps={None: "green", 1: "red"}).height(8),
    ]


def one_run() -> dashboard.Dashboard:
    detail = board("genk8s-run", "genk8s: one run").with_variable(label_variable("run", ALL))
    rows = {"Health": health, "Training": training, "Speed": speed, "GPUs": gpus, "Reliability": reliability}
    for title, panels in rows.items():
        detail.with_row(dashboard.Row(title))
        for panel in panels():
            detail.with_panel(panel)
    return detail


def render() -> dict[str, str]:
    """The JSON of each dashboard, by file name."""
    files = {}
    for name, builder in {"runs.json": all_runs(), "run.json": one_run()}.items():
        document = json.loads(JSONEncoder().encode(builder.build()))
        for number, panel in enumerate(document["panels"], 1):
            panel["id"] = number
        files[name] = json.dumps(document, indent=1, sort_keys=True) + "\n"
    return files


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
