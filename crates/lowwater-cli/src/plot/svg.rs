//! Square panels with axes, side by side.

use std::collections::BTreeMap;
use std::ops::Range;

/// A panel's side, in pixels.
pub const SIDE: f64 = 560.0;
const LEFT: f64 = 90.0;
const TOP: f64 = 44.0;
const RIGHT: f64 = 24.0;
const BOTTOM: f64 = 56.0;

#[derive(Default)]
pub struct Drawing {
    body: String,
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
    pub fn panel(&mut self, title: &str, [x, y]: [Axis; 2], content: impl FnOnce(&mut Self)) {
        let left = self.width() + LEFT;
        self.titles.push(title.into());
        self.body += &format!("<g transform=\"translate({left} {TOP})\">\n");
        self.body += &format!("<svg width=\"{SIDE}\" height=\"{SIDE}\">\n");
        self.tags.clear();
        content(self);
        self.body += "</svg>\n";
        let mut frame = format!("M0 0H{SIDE}V{SIDE}H0z");
        for (at, text) in &x.ticks {
            frame += &format!("M{at:.1} {SIDE}v5");
            self.text([*at, SIDE + 19.0], "", text);
        }
        for (at, text) in &y.ticks {
            frame += &format!("M0 {at:.1}h-5");
            self.text([-8.0, at + 4.0], "text-anchor=\"end\"", text);
        }
        self.body += &format!("<path d=\"{frame}\" fill=\"none\" stroke=\"#777\"/>\n");
        self.text([SIDE / 2.0, -16.0], "font-size=\"16\" font-weight=\"bold\"", title);
        self.text([SIDE / 2.0, SIDE + 42.0], "", &x.name);
        self.text([-SIDE / 2.0, 18.0 - LEFT], "transform=\"rotate(-90)\"", &y.name);
        self.body += "</g>\n";
    }

    /// Strokes `paths`, whose unit is `unit` pixels, as is that of `width`.
    pub fn stroke(&mut self, paths: Paths, unit: f64, width: f64, cap: &str) {
        for (colour, data) in paths.0 {
            self.body += &format!(
                "<path transform=\"scale({unit})\" fill=\"none\" stroke=\"{colour}\" \
                 stroke-width=\"{width}\" stroke-linecap=\"{cap}\" d=\"{data}\"/>\n"
            );
        }
    }

    /// Writes a cluster's label so that it can be read on any colour, unless it would cover another.
    pub fn tag(&mut self, [x, y]: [f64; 2], label: usize) {
        if self.tags.iter().any(|tag| (tag[0] - x).abs() < 18.0 && (tag[1] - y).abs() < 12.0) {
            return;
        }
        self.tags.push([x, y]);
        let style =
            "font-weight=\"bold\" stroke=\"#fff\" stroke-width=\"3\" paint-order=\"stroke\"";
        self.text([x, y + 4.0], style, &label.to_string());
    }

    fn text(&mut self, [x, y]: [f64; 2], attributes: &str, text: &str) {
        let text = escape(text);
        self.body += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{text}</text>\n");
    }

    fn width(&self) -> f64 {
        self.titles.len() as f64 * (LEFT + SIDE + RIGHT)
    }

    pub fn svg(&self) -> String {
        let (width, height, body) = (self.width(), TOP + SIDE + BOTTOM, &self.body);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" role=\"img\" \
             font-family=\"sans-serif\" font-size=\"12\" text-anchor=\"middle\" fill=\"#222\">\n\
             <title>{}</title>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n",
            escape(&self.titles.join("; "))
        )
    }

    pub fn html(&self) -> String {
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>{}</title>\n\
             <style>body>svg{{max-height:96vh}}</style>\n<body>\n{}</body>\n</html>\n",
            escape(&self.titles.join("; ")),
            self.svg()
        )
    }
}

/// XML has no way to write most control characters.
fn escape(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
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
