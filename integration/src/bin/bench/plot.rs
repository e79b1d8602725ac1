//! Bars for the time of each verb, on one linear scale.

use crate::contender::Contender;
use crate::rounds::{Life, VERBS};
use crate::samples::figure;

const WIDTH: u32 = 760;
const ROW: u32 = 22;
const MARGIN: u32 = 16;
const BARS_START: u32 = 220;
const LONGEST_BAR: f64 = 440.0;

pub fn draw(contenders: &[Contender], lives: &[Life]) -> String {
    let all = lives.iter().flatten().map(|times| &times.chain);
    let slowest = all.filter(|s| !s.is_empty()).map(|s| s.p99());
    let scale = LONGEST_BAR / slowest.fold(0.0, f64::max);

    let mut y = MARGIN + ROW / 2;
    let title = "Milliseconds for one container: median (bar) and 99th percentile (line)";
    let mut shapes = vec![text(MARGIN, y, "", title)];
    for (step, verb) in VERBS.into_iter().enumerate() {
        y += ROW / 2;
        shapes.push(text(MARGIN, y + ROW, r#" font-weight="bold""#, verb.name()));
        for (&contender, life) in contenders.iter().zip(lives) {
            let samples = &life[step].chain;
            if samples.is_empty() {
                continue;
            }
            y += ROW;
            let (median, p99) = (samples.median() * scale, samples.p99() * scale);
            let (name, label) = (contender.to_string(), figure(samples.median()));
            shapes.extend([
                text(BARS_START - 8, y, r#" text-anchor="end""#, &name),
                bar(y, p99, 2, colour(contender)),
                bar(y, median, 16, colour(contender)),
                text(BARS_START + p99 as u32 + 8, y, "", &label),
            ]);
        }
    }
    let (height, shapes) = (y + MARGIN + ROW / 2, shapes.join("\n"));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="{WIDTH}" height="{height}" fill="white"/>
{shapes}
</svg>
"#
    )
}

fn colour(contender: Contender) -> &'static str {
    match contender {
        Contender::Holdfast => "#0b6bcb",
        _ => "#8c959f",
    }
}

fn text(x: u32, middle: u32, attributes: &str, words: &str) -> String {
    let baseline = middle + 4;
    format!(r#"<text x="{x}" y="{baseline}"{attributes}>{words}</text>"#)
}

fn bar(middle: u32, length: f64, height: u32, fill: &str) -> String {
    let y = middle - height / 2;
    format!(
        r#"<rect x="{BARS_START}" y="{y}" width="{length:.1}" height="{height}" fill="{fill}"/>"#
    )
}
