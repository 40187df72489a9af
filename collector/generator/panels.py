"""The three kinds of panel, and the frame that the dashboards share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus
from grafana_foundation_sdk.builders import heatmap as heatmaps
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders import timeseries as graphs
from grafana_foundation_sdk.models import common as choices
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from collector.generator import promql
from otel_llmstats import catalogue
from otel_llmstats.catalogue import Metric

type Panel = graphs.Panel | heatmaps.Panel | tables.Panel

TAG = "llmstats"
SOURCE = choices.DataSourceRef(type_val="prometheus", uid="${source}")

_GRID_WIDTH = 24
_UNITS = {"s": "s", "By": "bytes", "W": "watt", "1": "percentunit"}
_HEADINGS = {
    catalogue.MODEL: "Model",
    catalogue.DEVICE_POOL: "Pool",
    catalogue.DEVICE_POOL_ID: "Pool id",
    catalogue.JOB_ARN: "Job ARN",
    catalogue.JOB_ID: "Job id",
    catalogue.RANK: "Rank",
    catalogue.LOAD_STAGE: "Stage",
    catalogue.ERROR_TYPE: "Error",
    catalogue.TIMER_NAME: "Timer",
    promql.SERVICE: "Service",
}


class Line(NamedTuple):
    expression: str
    legend: str
    exemplars: bool = False


class Column(NamedTuple):
    heading: str
    unit: str
    expression: str


def unit_of(metric: Metric) -> str:
    return _UNITS.get(metric.unit, "short")


def legend(*attributes: str) -> str:
    return " ".join(f"{{{{{promql.label(attribute)}}}}}" for attribute in attributes)


def summed(expression: str, *by: str) -> Line:
    return Line(promql.total(expression, by), legend(*by))


def greatest(expression: str, *by: str) -> Line:
    return Line(promql.greatest(expression, by), legend(*by))


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(chr(ord("A") + index)).datasource(SOURCE).expr(expression)


def graph(title: str, about: str, unit: str, *lines: Line, stacked: bool = False) -> Panel:
    tooltip = common.VizTooltipOptions().mode(choices.TooltipDisplayMode.MULTI)
    panel = (
        graphs.Panel()
        .title(title)
        .description(about)
        .unit(unit)
        .min(0)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(tooltip.sort(choices.SortOrder.DESCENDING))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(choices.StackingMode.NORMAL)).fill_opacity(50)
    for index, line in enumerate(lines):
        query = _query(index, line.expression).range().legend_format(line.legend)
        panel.with_target(query.exemplar(line.exemplars))
    return panel


def gauge(title: str, metric: Metric, *by: str) -> Panel:
    """Summed over processes, unless they all read the same thing, such as a card's power."""
    combine = greatest if metric.shared else summed
    line = combine(promql.current(promql.series(metric)), *by)
    return graph(title, metric.description, unit_of(metric), line)


def percentiles(title: str, metric: Metric, *by: str) -> Panel:
    # Exemplars belong to the histogram, so one line's query brings them all.
    lines = [
        Line(promql.quantile(rank / 100, metric, by), f"p{rank} {legend(*by)}", rank == 99)
        for rank in (50, 95, 99)
    ]
    return graph(title, metric.description, unit_of(metric), *lines)


def heatmap(title: str, metric: Metric) -> Panel:
    query = _query(0, promql.buckets(metric)).range().format(PromQueryFormat.HEATMAP)
    colors = heatmaps.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues")
    return (
        heatmaps.Panel()
        .title(title)
        .description("How many a second fell in each range; two bands mean two kinds of work.")
        .with_target(query.legend_format(legend("le")))
        .y_axis(heatmaps.YAxisConfig().unit(unit_of(metric)))
        .color(colors.steps(64).exponent(0.5))
        .cell_values(heatmaps.CellValues().unit("cps"))
        .filter_values(heatmaps.FilterValueRange().le(1e-9))
        .tooltip(heatmaps.HeatmapTooltip().mode(choices.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def table(title: str, about: str, rows: Sequence[str], *columns: Column) -> Panel:
    """A row for each combination of `rows`, by which every column's query must be grouped."""
    fields = {promql.label(attribute): _HEADINGS[attribute] for attribute in rows}
    panel = tables.Panel().title(title).description(about).show_header(True)
    panel.cell_options(choices.TableAutoCellOptions())
    options: Any = panel.build().options
    options.footer = None  # the SDK's default, which Grafana's schema no longer has
    for index, column in enumerate(columns):
        query = _query(index, column.expression).instant().format(PromQueryFormat.TABLE)
        panel.with_target(query)
        field = f"Value #{query.build().ref_id}"  # as Grafana names them, given two or more
        fields[field] = column.heading
        panel.override_by_name(column.heading, [models.DynamicConfigValue("unit", column.unit)])
    arranged = {
        "excludeByName": {"Time": True},
        "indexByName": {field: index for index, field in enumerate(fields)},
        "renameByName": fields,
    }
    return (
        panel.with_transformation(models.DataTransformerConfig("merge", options={}))
        .with_transformation(models.DataTransformerConfig("organize", options=arranged))
        .sort_by([common.TableSortByFieldState().display_name(columns[0].heading).desc(True)])
    )


def _variable(name: str, attribute: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(_HEADINGS[attribute])
        .datasource(SOURCE)
        .query(f"label_values({promql.PRESENT}, {promql.label(attribute)})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # matches a series that lacks the label too
        .current(models.VariableOption(text="All", value="$__all"))
    )


def assemble(
    uid: str, title: str, about: str, sections: Mapping[str, Sequence[Sequence[Panel]]]
) -> models.Dashboard:
    """Each section is a list of lines, whose panels share the width."""
    others = dashboard.DashboardLink("LLM stats").type(models.DashboardLinkType.DASHBOARDS)
    board = (
        dashboard.Dashboard(title)
        .uid(f"{TAG}-{uid}")
        .description(about)
        .tags([TAG])
        .link(others.tags([TAG]).include_vars(True).keep_time(True))
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
    )
    for name, attribute in promql.VARIABLES.items():
        board.with_variable(_variable(name, attribute))
    ids = itertools.count(1)
    for heading, lines in sections.items():
        board.with_row(dashboard.Row(heading).id(next(ids)))
        for line in lines:
            for panel in line:
                width = _GRID_WIDTH // len(line)
                board.with_panel(panel.id(next(ids)).datasource(SOURCE).span(width).height(8))

    built = board.build()
    for variable in built.templating.list_val or ():
        # The SDK fills these in on every variable; Grafana's schema has them for none.
        variable.auto = variable.auto_min = variable.auto_count = None
    link: Any
    for link in built.links or ():
        link.placement = None  # in view; the SDK would put them in a menu
    return built
