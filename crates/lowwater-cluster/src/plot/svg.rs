//! Square panels with axes, side by side.

use std::collections::BTreeMap;
use std::ops::Range;

use ::svg::Node;
use ::svg::node::element::{Element, Group, Path, Rectangle, SVG, Title};

/// A panel's side, in pixels.
pub const SIDE: f64 = 560.0;
const LEFT: f64 = 90.0;
const TOP: f64 = 44.0;
const RIGHT: f64 = 24.0;
const BOTTOM: f64 = 56.0;

/// A finished picture.
#[derive(Default)]
pub struct Drawing {
    panels: Vec<Group>,
    /// What has been drawn in the open panel.
    marks: Vec<Box<dyn Node>>,
    titles: Vec<String>,
    /// Where the last panel has labels.
    tags: Vec<[f64; 2]>,
}

/// One side of a panel.
pub struct Axis {
    pub name: String,
    /// Pixels from the left or the top, and what to write there.
    pub ticks: Vec<(f64, String)>,
}

/// Path data for each colour.
#[derive(Default)]
pub struct Paths(BTreeMap<&'static str, String>);

impl Paths {
    pub fn add(&mut self, colour: &'static str, data: &str) {
        self.0.entry(colour).or_default().push_str(data);
    }
}

impl Drawing {
    /// Adds a panel, in whose square `content` draws, from 0 to [`SIDE`] rightwards and downwards.
    pub(super) fn panel(
        &mut self,
        title: &str,
        [x, y]: [Axis; 2],
        content: impl FnOnce(&mut Self),
    ) {
        self.tags.clear();
        content(self);
        let square =
            self.marks.drain(..).fold(SVG::new().set("width", SIDE).set("height", SIDE), SVG::add);
        let mut panel = Group::new()
            .set("transform", format!("translate({} {TOP})", self.width() + LEFT))
            .add(square);
        let mut frame = format!("M0 0H{SIDE}V{SIDE}H0z");
        for (at, label) in &x.ticks {
            frame += &format!("M{at:.1} {SIDE}v5");
            panel.append(text([*at, SIDE + 19.0], label, ""));
        }
        for (at, label) in &y.ticks {
            frame += &format!("M0 {at:.1}h-5");
            panel.append(text([-8.0, at + 4.0], label, "text-anchor: end"));
        }
        panel.append(Path::new().set("d", frame).set("fill", "none").set("stroke", "#777"));
        panel.append(text([SIDE / 2.0, -16.0], title, "font: bold 16px sans-serif"));
        panel.append(text([SIDE / 2.0, SIDE + 42.0], &x.name, ""));
        let name = text([-SIDE / 2.0, 18.0 - LEFT], &y.name, "");
        panel.append(Group::new().set("transform", "rotate(-90)").add(name));
        self.panels.push(panel);
        self.titles.push(title.into());
    }

    /// Strokes `paths`, whose unit is `unit` pixels, as is that of `width`.
    pub(super) fn stroke(&mut self, paths: Paths, unit: f64, width: f64, cap: &str) {
        for (colour, data) in paths.0 {
            let path = Path::new().set("d", data).set("transform", format!("scale({unit})"));
            let path = path.set("fill", "none").set("stroke", colour).set("stroke-width", width);
            self.marks.push(path.set("stroke-linecap", cap).into());
        }
    }

    /// Writes a cluster's label so that it can be read on any colour, unless it would cover another.
    pub(super) fn tag(&mut self, [x, y]: [f64; 2], label: usize) {
        if self.tags.iter().any(|tag| (tag[0] - x).abs() < 18.0 && (tag[1] - y).abs() < 12.0) {
            return;
        }
        self.tags.push([x, y]);
        let halo = "font-weight: bold; stroke: #fff; stroke-width: 3; paint-order: stroke";
        self.marks.push(text([x, y + 4.0], &label.to_string(), halo).into());
    }

    fn width(&self) -> f64 {
        self.titles.len() as f64 * (LEFT + SIDE + RIGHT)
    }

    /// The text of an SVG file, which has no scripts.
    pub fn svg(&self) -> String {
        let page = SVG::new()
            .set("viewBox", (0.0, 0.0, self.width(), TOP + SIDE + BOTTOM))
            .set("role", "img")
            .set("style", "font: 12px sans-serif; text-anchor: middle; fill: #222")
            .add(self.title())
            .add(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "#fff"));
        format!("{}\n", self.panels.iter().cloned().fold(page, SVG::add))
    }

    /// The same as a page.
    pub fn html(&self) -> String {
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n{}\n\
             <style>body>svg{{max-height:96vh}}</style>\n<body>\n{}</body>\n</html>\n",
            self.title(),
            self.svg()
        )
    }

    fn title(&self) -> Title {
        Title::new(self.titles.join("; "))
    }
}

fn text([x, y]: [f64; 2], content: &str, style: &str) -> Element {
    let mut text = Element::new("text");
    text.assign("x", format!("{x:.1}"));
    text.assign("y", format!("{y:.1}"));
    text.assign("style", style);
    // XML has no way to write most control characters.
    let is_barred = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.append(::svg::node::Text::new(content.replace(is_barred, " ")));
    text
}

/// A few round numbers in `range`, with their texts.
pub fn round_numbers(range: Range<f64>) -> Vec<(f64, String)> {
    let rough = (range.end - range.start) / 6.0;
    let exponent = rough.log10().floor();
    let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * 10f64.powf(exponent));
    let Some(step) = steps.into_iter().find(|&step| step >= rough) else { return Vec::new() };
    let first = (range.start / step).ceil();
    let values = (0..8).map(|index| (first + f64::from(index)) * step + 0.0);
    values.filter(|value| range.contains(value)).map(|value| (value, show(value))).collect()
}

/// A round number, without the noise in its last digits.
pub fn show(value: f64) -> String {
    let value: f64 = format!("{value:.12e}").parse().unwrap_or(value);
    let is_plain = value == 0.0 || (1e-4..1e9).contains(&value.abs());
    if is_plain { value.to_string() } else { format!("{value:e}") }
}
