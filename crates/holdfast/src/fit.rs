//! Fitting a table to the terminal, one line a row.

use std::fmt::Display;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use crate::output::{PLAIN, plain, styled};

/// Between the columns of [`crate::output::table`].
const GAP: usize = 2;
const ELLIPSIS: &str = "..";
/// A name keeps at least so many characters.
const SHORTEST_NAME: usize = 10;

pub struct Cell {
    style: Style,
    /// The ways to write it, best first.
    forms: Vec<String>,
}

impl Cell {
    pub fn fixed(style: Style, text: impl Display) -> Self {
        let forms = vec![plain(text)];
        Self { style, forms }
    }

    /// Best first.
    pub fn forms(forms: impl IntoIterator<Item = String>) -> Self {
        let forms = forms.into_iter().map(plain).collect();
        Self {
            style: PLAIN,
            forms,
        }
    }

    /// It loses its middle, since the names of a deployment's pods differ only at the end.
    pub fn name(name: &str) -> Self {
        let characters = Vec::from_iter(name.chars());
        let keeping = |count: usize| {
            let start = String::from_iter(characters.iter().take(count / 2));
            let end =
                String::from_iter(characters.iter().skip(characters.len() - count.div_ceil(2)));
            format!("{start}{ELLIPSIS}{end}")
        };
        let counts = SHORTEST_NAME..characters.len().saturating_sub(ELLIPSIS.len());
        Self::forms([name.into()].into_iter().chain(counts.rev().map(keeping)))
    }

    /// The best form that fits, or else the narrowest.
    fn within(&self, width: usize) -> &str {
        let fitting = self.forms.iter().find(|form| form.width() <= width);
        let narrowest = || self.forms.iter().min_by_key(|form| form.width());
        fitting.or_else(narrowest).map_or("", String::as_str)
    }
}

/// The cells as text. The columns in `giving_way` are narrowed in that order, no further than
/// `columns` makes necessary. If even that is not enough, the rows stay too wide.
pub fn rows<const N: usize>(
    rows: &[[Cell; N]],
    columns: Option<usize>,
    giving_way: &[usize],
) -> Vec<[String; N]> {
    let width_of = |column: usize, limit: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells
            .map(|cell| cell.within(limit).width())
            .max()
            .unwrap_or_default()
    };
    let mut widths: [usize; N] = std::array::from_fn(|column| width_of(column, usize::MAX));
    // The second pass hands back the room that a later column has freed beyond the need.
    for &column in giving_way.iter().chain(giving_way.iter().rev()) {
        let total = widths.iter().sum::<usize>() + GAP * N.saturating_sub(1);
        if let (Some(columns), Some(width)) = (columns, widths.get_mut(column)) {
            *width = width_of(column, columns.saturating_sub(total - *width));
        }
    }
    let text = |row: &[Cell; N]| {
        let mut widths = widths.into_iter();
        (row.each_ref())
            .map(|cell| styled(cell.style, cell.within(widths.next().unwrap_or_default())))
    };
    rows.iter().map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(columns: Option<usize>) -> String {
        let ports = ["80->8080/tcp, 81->8081/tcp", "80, 81", "80 +1"].map(String::from);
        let row = [Cell::name("coredns-5d78c9869d-x7k2p"), Cell::forms(ports)];
        rows(&[row], columns, &[1, 0]).concat().join("  ")
    }

    #[test]
    fn columns_give_way_in_order_and_no_further_than_they_must() {
        let whole = "coredns-5d78c9869d-x7k2p  80->8080/tcp, 81->8081/tcp";
        assert_eq!(fitted(None), whole);
        assert_eq!(fitted(Some(whole.len())), whole);
        assert_eq!(
            fitted(Some(whole.len() - 1)),
            "coredns-5d78c9869d-x7k2p  80, 81"
        );
        assert_eq!(fitted(Some(25)), "coredns-..9d-x7k2p  80 +1");
        assert_eq!(fitted(Some(1)), "cored..x7k2p  80 +1");
    }

    #[test]
    fn a_wide_character_takes_two_columns() {
        assert_eq!(Cell::name(&"字".repeat(20)).within(25).width(), 24);
    }
}
