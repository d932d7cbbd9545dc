//! The headline figures as an SVG of bars, each panel on its own scale from zero.

use std::fmt::Write;

const WIDTH: usize = 760;
const ROW: usize = 22;
const BARS_START: usize = 280;
const LONGEST_BAR: f64 = 400.0;

pub(crate) struct Panel {
    pub title: String,
    pub decimals: usize,
    pub bars: Vec<(&'static str, f64)>,
}

fn colour(name: &str) -> &'static str {
    if name.starts_with("Postrider") {
        "#1a6fd4"
    } else if name.starts_with("Debezium") {
        "#d9730d"
    } else {
        "#a5adb8"
    }
}

pub(crate) fn draw(panels: &[Panel]) -> Result<String, std::fmt::Error> {
    let mut shapes = String::new();
    let mut y = 0;
    for Panel {
        title,
        decimals,
        bars,
    } in panels
    {
        y += ROW * 3 / 2;
        writeln!(
            shapes,
            r#"<text x="16" y="{y}" font-weight="bold">{title}</text>"#
        )?;
        let largest = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        for (name, value) in bars {
            y += ROW;
            let length = (value / largest * LONGEST_BAR).ceil() as usize;
            let fill = colour(name);
            writeln!(
                shapes,
                r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#,
                BARS_START - 8
            )?;
            writeln!(
                shapes,
                r#"<rect x="{BARS_START}" y="{}" width="{length}" height="15" fill="{fill}"/>"#,
                y - 12
            )?;
            writeln!(
                shapes,
                r#"<text x="{}" y="{y}">{value:.decimals$}</text>"#,
                BARS_START + length + 6
            )?;
        }
    }
    let style = r##"font-family="sans-serif" font-size="13" fill="#1c2430""##;
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{}" {style}>
<rect width="100%" height="100%" fill="white"/>
{shapes}</svg>
"#,
        y + ROW
    ))
}
