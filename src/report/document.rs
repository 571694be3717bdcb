//! A page's content, which the templates turn into HTML and Markdown. Every string in it is plain text.

use std::io;

use minijinja::value::{Serde, Value};
use minijinja::{Environment, context};
use serde::Serialize;

use super::chart::{Chart, palette};
use super::escape;

#[derive(Default, Serialize)]
pub struct Document {
    pub title: String,
    /// Where the figures come from: a word, and a sentence.
    pub stamp: Option<(String, String)>,
    /// What the figures are of.
    pub facts: Vec<(&'static str, String)>,
    pub tiles: Vec<Tile>,
    pub sections: Vec<Section>,
    pub footer: String,
}

/// A headline figure.
#[derive(Serialize)]
pub struct Tile {
    pub name: String,
    pub value: String,
    pub note: String,
}

#[derive(Serialize)]
pub struct Section {
    title: String,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Block {
    Text(String),
    /// A paragraph that starts with a few words in bold.
    Lead(String, String),
    Warning(String),
    List(Vec<String>),
    Table(Table),
    Figures(Vec<Figure>),
    /// The explorer's data. Markdown leaves it out.
    Explorer(serde_json::Value),
}

#[derive(Serialize)]
pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
    /// Whether each column holds numbers.
    numeric: Vec<bool>,
    /// For each row, the folder of the report that its first cell links to.
    pub folders: Vec<String>,
}

#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    title: String,
    caption: String,
    is_wide: bool,
    element: String,
    #[serde(skip)]
    pub file: String,
}

impl Table {
    /// A column that has nothing in any row is dropped.
    pub fn new(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let filled = |column: usize| rows.iter().map(move |row| &row[column]).filter(|cell| !cell.is_empty());
        let columns: Vec<_> = (0..header.len()).filter(|&column| filled(column).next().is_some()).collect();
        let is_number = |cell: &String| cell.starts_with(|first: char| first.is_ascii_digit() || "+−±".contains(first));
        Self {
            header: columns.iter().map(|&column| header[column].into()).collect(),
            numeric: columns.iter().map(|&column| column > 0 && filled(column).all(is_number)).collect(),
            rows: rows.iter().map(|row| columns.iter().map(|&column| row[column].clone()).collect()).collect(),
            folders: Vec::new(),
        }
    }
}

impl Block {
    pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self::Table(Table::new(header, rows))
    }

    pub fn figures(charts: impl IntoIterator<Item = Chart>, subtitle: &str) -> io::Result<Self> {
        let figure = |mut chart: Chart| {
            if chart.subtitle.is_empty() {
                chart.subtitle = subtitle.into();
            }
            let (is_wide, element, file) = (chart.is_wide(), chart.element()?, chart.file()?);
            Ok(Figure { name: chart.name, title: chart.title, caption: chart.caption, is_wide, element, file })
        };
        charts.into_iter().map(figure).collect::<io::Result<_>>().map(Self::Figures)
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) | Self::Lead(_, text) | Self::Warning(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Table(table) => table.rows.is_empty(),
            Self::Figures(figures) => figures.is_empty(),
            Self::Explorer(_) => false,
        }
    }
}

impl Document {
    /// Empty blocks are left out, and so is a section that has no others.
    pub fn add(&mut self, title: &str, blocks: impl IntoIterator<Item = Block>) {
        let blocks: Vec<_> = blocks.into_iter().filter(|block| !block.is_empty()).collect();
        self.sections.extend((!blocks.is_empty()).then(|| Section { title: title.into(), blocks }));
    }

    pub fn figures(&self) -> impl Iterator<Item = &Figure> {
        let blocks = self.sections.iter().flat_map(|section| &section.blocks);
        blocks.flat_map(|block| if let Block::Figures(figures) = block { figures.as_slice() } else { &[] })
    }

    pub fn html(&self) -> io::Result<String> {
        let mut templates = Environment::new();
        templates.add_filter("json", |data: Value| {
            Value::from_safe_string(escape::script_data(&serde_json::to_string(&data).unwrap_or_default()))
        });
        let style = include_str!("templates/page.css").to_owned() + &palette::dark_style();
        let page = context! { page => Serde(self), style, script => include_str!("templates/explorer.js") };
        templates.render_named_str("page.html", include_str!("templates/page.html"), page).map_err(io::Error::other)
    }

    pub fn markdown(&self) -> io::Result<String> {
        let mut templates = Environment::new();
        templates.set_formatter(|out, _, value| Ok(out.write_str(&escape::markdown(&value.to_string()))?));
        let page = context! { page => Serde(self) };
        templates.render_named_str("page.md", include_str!("templates/page.md.jinja"), page).map_err(io::Error::other)
    }
}
