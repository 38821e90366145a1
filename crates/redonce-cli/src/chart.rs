//! Charts, for the terminal and as SVG.

use std::path::Path;

use anyhow::Context;
use plotters::prelude::*;

/// Told apart with the common kinds of colour blindness too.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(60, 60, 60),
];

/// A bar that is solid up to `low` and shaded up to `high`, where `most` fills `width`.
pub(crate) fn bar(low: f64, high: f64, most: f64, width: usize) -> String {
    let cells = |value: f64| {
        if value > 0.0 { ((value / most * width as f64).round() as usize).max(1) } else { 0 }
    };
    "█".repeat(cells(low)) + &"░".repeat(cells(high).saturating_sub(cells(low)))
}

/// One character for each value, as high as the value is against `most`.
pub(crate) fn sparkline(values: impl IntoIterator<Item = f64>, most: f64) -> String {
    let levels = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    values.into_iter().map(|value| levels[((value / most * 8.0).ceil() as usize).min(8)]).collect()
}

/// One line, or a band where a point's low and high differ.
pub(crate) struct Series {
    pub(crate) name: String,
    /// The x, the low and the high.
    pub(crate) points: Vec<(f64, f64, f64)>,
}

pub(crate) struct Chart<'a> {
    pub(crate) title: &'a str,
    pub(crate) x: &'a str,
    pub(crate) y: &'a str,
    pub(crate) series: Vec<Series>,
    /// Whether each series gets a panel of its own, with the same scales.
    pub(crate) panels: bool,
}

impl Chart<'_> {
    pub(crate) fn write_svg(&self, path: &Path) -> anyhow::Result<()> {
        let mut svg = String::new();
        self.draw(&mut svg)?;
        std::fs::write(path, svg).with_context(|| format!("can't write {}", path.display()))
    }

    fn draw(&self, svg: &mut String) -> anyhow::Result<()> {
        let panels = if self.panels { self.series.len() } else { 1 };
        let height = if self.panels { 50 + 135 * panels as u32 } else { 420 };
        let root = SVGBackend::with_string(svg, (760, height)).into_drawing_area();
        root.fill(&WHITE)?;
        let areas = root.titled(self.title, ("sans-serif", 21))?.split_evenly((panels, 1));

        let points = || self.series.iter().flat_map(|series| &series.points);
        let (left, right) = points().fold((f64::MAX, 0.0f64), |(left, right), point| {
            (left.min(point.0), right.max(point.0))
        });
        let top = points().map(|point| point.2).fold(1e-9, f64::max) * 1.08;
        let xs = left.min(right)..right.max(left.min(right) + 1.0);
        let label = |value: &f64| format!("{}", (value * 1000.0).round() / 1000.0);

        let mut colours = COLOURS.into_iter().cycle();
        for (at, (area, group)) in areas
            .iter()
            .zip(self.series.chunks(if self.panels { 1 } else { usize::MAX }))
            .enumerate()
        {
            let last = at + 1 == panels;
            let mut chart = ChartBuilder::on(area)
                .margin(6)
                .margin_right(20)
                .x_label_area_size(if last { 40 } else { 20 })
                .y_label_area_size(62)
                .build_cartesian_2d(xs.clone(), 0.0..top)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(RGBColor(228, 228, 228))
                .x_labels(if self.panels { 10 } else { ((xs.end - xs.start) as usize + 1).min(10) })
                .y_labels(if self.panels { 4 } else { 8 })
                .x_label_formatter(&label)
                .y_label_formatter(&label)
                .label_style(("sans-serif", 14))
                .x_desc(if last { self.x } else { "" })
                .y_desc(if at == panels / 2 { self.y } else { "" })
                .draw()?;
            for (series, colour) in group.iter().zip(&mut colours) {
                let (lows, highs) = (
                    series.points.iter().map(|p| (p.0, p.1)),
                    series.points.iter().map(|p| (p.0, p.2)),
                );
                chart.draw_series([Polygon::new(
                    highs.clone().chain(lows.rev()).collect::<Vec<_>>(),
                    colour.mix(0.25),
                )])?;
                chart
                    .draw_series(LineSeries::new(highs, colour.stroke_width(2)))?
                    .label(&series.name)
                    .legend(move |(x, y)| {
                        PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3))
                    });
            }
            let corner = if self.panels {
                SeriesLabelPosition::UpperRight
            } else {
                SeriesLabelPosition::UpperLeft
            };
            chart
                .configure_series_labels()
                .position(corner)
                .label_font(("sans-serif", 15))
                .background_style(WHITE.mix(0.9))
                .draw()?;
        }
        Ok(root.present()?)
    }
}
