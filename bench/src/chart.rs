//! Bar charts on a logarithmic scale, since the results span several orders of magnitude.

use std::{error::Error, path::Path};

use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::{
    contenders::Role,
    report::{Row, figure},
};

const PANEL: i32 = 260;
const LABELS: i32 = 150;
const BAR: i32 = 14;
const GREY: RGBColor = RGBColor(150, 150, 150);
/// The workloads of the README's chart, and their titles there.
const HEADLINE: [(&str, &str); 4] = [
    ("one name", "one task on a free lock"),
    ("64 names", "64 tasks, a lock each"),
    ("hot 8x1", "8 clients on one lock"),
    ("flash sale 1x101", "101 tasks on one lock"),
];

struct Bar {
    /// The band of the chart, and its panel.
    at: (String, String),
    label: String,
    value: f64,
    colour: RGBColor,
}

pub(crate) fn draw_all(folder: &Path, rows: &[Row]) -> Result<(), Box<dyn Error>> {
    let bar = |row: &Row, at: (&str, &str), label: &str, value| {
        let colour = match &*row.contender {
            "lock-any fair" | "lock-any dropped" => RGBColor(0, 114, 178),
            "lock-any unfair" => RGBColor(230, 159, 0),
            _ => GREY,
        };
        Bar { at: (at.0.to_owned(), at.1.to_owned()), label: label.to_owned(), value, colour }
    };
    let in_group = |group: &'static str| rows.iter().filter(move |row| row.group == group);
    let raced = || in_group("uncontended").chain(in_group("contended"));
    let is_best_peer = |row: &Row| {
        let mut rivals = raced().filter(|peer| peer.role == Role::Peer && peer.is_same_race(row));
        rivals.all(|peer| peer.grants_per_second <= row.grants_per_second)
    };
    let short = |row: &Row| {
        row.contender.replace("lock-any ", "").split(',').next().unwrap_or_default().to_owned()
    };
    let shown = || raced().filter(|row| row.role != Role::Peer || is_best_peer(row));

    let rates = shown()
        .map(|row| bar(row, (row.workload, &row.server), &short(row), row.grants_per_second));
    draw(
        &folder.join("throughput.svg"),
        "Grants per second: lock-any (coloured), the best peer and the floor. Log scale; longer is better.",
        rates.collect(),
    )?;
    let is_default = |row: &&Row| row.role == Role::Peer || row.contender == "lock-any fair";
    let rates = shown().filter(is_default).filter_map(|row| {
        let (_, title) = HEADLINE.iter().find(|(workload, _)| *workload == row.workload)?;
        let label = short(row).replace("fair", "lock-any");
        Some(bar(row, (&row.server, title), &label, row.grants_per_second))
    });
    draw(
        &folder.join("headline.svg"),
        "Grants per second: lock-any (blue) and the best other lock. Log scale; longer is better.",
        rates.collect(),
    )?;
    let hot = shown().filter(|row| row.workload.starts_with("hot"));
    let waits =
        hot.map(|row| bar(row, (row.workload, &row.server), &short(row), row.longest_wait_ms));
    draw(
        &folder.join("longest-wait.svg"),
        "Longest wait in milliseconds. Log scale; shorter is better.",
        waits.collect(),
    )?;
    let sales = in_group("argument").map(|row| {
        let refused = if row.refused_per_round > 0.0 {
            format!(" ({:.0} refused)", row.refused_per_round)
        } else {
            String::new()
        };
        bar(row, (&row.server, row.workload), &(row.contender.clone() + &refused), row.round_ms)
    });
    draw(
        &folder.join("argument.svg"),
        "Milliseconds until every buyer is done. Log scale; shorter is better.",
        sales.collect(),
    )
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    names.fold(Vec::new(), |mut seen, name| {
        seen.extend((!seen.contains(&name)).then_some(name));
        seen
    })
}

fn draw(file: &Path, title: &str, bars: Vec<Bar>) -> Result<(), Box<dyn Error>> {
    if bars.is_empty() {
        return Ok(());
    }
    let (bands, panels) =
        (distinct(bars.iter().map(|bar| &bar.at.0)), distinct(bars.iter().map(|bar| &bar.at.1)));
    let within = |band: &String, panel: &String| -> Vec<&Bar> {
        bars.iter().filter(|bar| (&bar.at.0, &bar.at.1) == (band, panel)).collect()
    };
    let height = |band: &String| {
        panels.iter().map(|panel| within(band, panel).len()).max().unwrap_or(0) as i32 * BAR + 14
    };
    let decades = || bars.iter().map(|bar| bar.value.max(1e-3).log10());
    let (low, high) =
        (decades().fold(f64::MAX, f64::min).floor() - 0.3, decades().fold(f64::MIN, f64::max));
    let width = (LABELS + PANEL * panels.len() as i32).max(1200);
    let panel_width = (width - LABELS) / panels.len() as i32;
    let left = |index: usize| LABELS + index as i32 * panel_width;

    let total_height = 60 + bands.iter().map(|band| height(band)).sum::<i32>();
    let area = SVGBackend::new(file, (width as u32, total_height as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let write = |text: &str, size: u32, at| {
        area.draw_text(
            text,
            &TextStyle::from(("sans-serif", size)).pos(Pos::new(HPos::Left, VPos::Center)),
            at,
        )
    };
    write(title, 18, (10, 18))?;
    panels.iter().enumerate().try_for_each(|(index, panel)| write(panel, 17, (left(index), 45)))?;
    let mut top = 58;
    for band in bands {
        area.draw(&PathElement::new([(10, top), (width - 10, top)], RGBColor(220, 220, 220)))?;
        write(band, 15, (10, top + height(band) / 2))?;
        for (index, panel) in panels.iter().enumerate() {
            for (bar, y) in within(band, panel).into_iter().zip((top + 7..).step_by(BAR as usize)) {
                let share = (bar.value.max(1e-3).log10() - low) / (high - low);
                let right = left(index) + (share * f64::from(panel_width) * 0.55) as i32;
                area.draw(&Rectangle::new(
                    [(left(index), y + 1), (right, y + BAR - 1)],
                    bar.colour.filled(),
                ))?;
                write(
                    &format!("{} {}", figure(bar.value), bar.label),
                    13,
                    (right + 4, y + BAR / 2),
                )?;
            }
        }
        top += height(band);
    }
    Ok(area.present()?)
}
