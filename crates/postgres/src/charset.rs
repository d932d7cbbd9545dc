//! Converts a database's text to UTF-8 on our side.
//!
//! Many encodings can hold characters that Unicode lacks, and Postgres fails rather than convert one.
//! Any role could stop the stream for good by writing one. So such a database's text comes unconverted.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::{Arc, Mutex, PoisonError},
};

use encoding_rs::Encoding;
use postrider_event::{Cell, Result, Tuple};

use crate::Connection;

/// The encoding of the text that the replication stream and table scans deliver.
#[derive(Clone, Debug)]
pub enum Charset {
    /// UTF-8, or the bytes of a SQL_ASCII database, which are passed on as they are.
    Utf8,
    /// An encoding with one byte for each character.
    SingleByte(&'static Encoding),
    /// One of the EUC encodings.
    MultiByte(Arc<Characters>),
}

/// Each character of an EUC encoding that Postgres can convert, by its bytes.
#[derive(Debug)]
pub struct Characters {
    in_unicode: HashMap<Vec<u8>, String>,
    /// The length of a character that begins with [`SHIFT_2`].
    shifted_length: usize,
}

/// The bytes that begin a character of EUC's second and third sets.
const SHIFT_2: u8 = 0x8e;
const SHIFT_3: u8 = 0x8f;

fn single_byte(encoding: &str) -> Option<&'static Encoding> {
    match encoding {
        "LATIN3" => Some(encoding_rs::ISO_8859_3),
        "WIN866" => None,
        name if name.starts_with("ISO_8859") => {
            Encoding::for_label(name.replace('_', "-").as_bytes())
        }
        name => Encoding::for_label(format!("windows-{}", name.strip_prefix("WIN")?).as_bytes()),
    }
}

impl Connection {
    /// The encoding to ask Postgres for. SQL_ASCII means that it converts nothing.
    pub fn transfer_encoding(&self) -> &'static str {
        let own = self.encoding();
        let may_fail = own == "SQL_ASCII" || own.starts_with("EUC_") || single_byte(own).is_some();
        if may_fail { "SQL_ASCII" } else { "UTF8" }
    }

    /// Whether the database's encoding has no character for this one, which [`Charset`] can yield.
    pub fn lacks_character(&self, character: char) -> bool {
        single_byte(self.encoding()).is_some()
            && matches!(character, '\u{80}'..='\u{9f}' | '\u{fffd}')
    }

    /// What text in the [`Self::transfer_encoding`] means.
    pub async fn charset(&self) -> Result<Charset> {
        static KNOWN: Mutex<Option<(String, Charset)>> = Mutex::new(None);
        let encoding = self.encoding();
        if !encoding.starts_with("EUC_") {
            return Ok(single_byte(encoding).map_or(Charset::Utf8, Charset::SingleByte));
        }
        let known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some((_, charset)) = known.filter(|(name, _)| name == encoding) {
            return Ok(charset);
        }
        let charset = Charset::MultiByte(Arc::new(self.read_characters().await?));
        *KNOWN.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((encoding.into(), charset.clone()));
        Ok(charset)
    }

    /// Asks the server, because libraries map some of these characters differently, and lack two of the encodings.
    async fn read_characters(&self) -> Result<Characters> {
        let is_taiwanese = self.encoding() == "EUC_TW";
        let sets = if is_taiwanese {
            "'', '8ea1', '8ea2', '8ea3', '8ea4', '8ea5', '8ea6', '8ea7'"
        } else {
            "'', '8f'"
        };
        let sql = format!(
            "DO $$ DECLARE code text; pairs text[] := '{{}}'; BEGIN
                FOR code IN SELECT prefix || to_hex(last) FROM generate_series(161, 254) last, (SELECT '8e' UNION ALL
                    SELECT shift || to_hex(first) FROM unnest(ARRAY[{sets}]) shift, generate_series(161, 254) first) p(prefix)
                LOOP BEGIN
                    pairs := pairs || (code || ':' || encode(convert(decode(code, 'hex'), getdatabaseencoding(), 'UTF8'), 'hex'));
                EXCEPTION WHEN data_exception THEN NULL; END; END LOOP;
                PERFORM set_config('postrider.characters', pairs::text, false);
            END $$"
        );
        self.run(&sql).await?;
        let sql = "SELECT decode(split_part(pair, ':', 1), 'hex'), decode(split_part(pair, ':', 2), 'hex')
            FROM unnest(current_setting('postrider.characters')::text[]) pair";
        let pairs = self.rows(sql, &[]).await?;
        let in_unicode = pairs
            .iter()
            .map(|pair| {
                (
                    pair.get(0),
                    String::from_utf8_lossy(pair.get(1)).into_owned(),
                )
            })
            .collect();
        Ok(Characters {
            in_unicode,
            shifted_length: if is_taiwanese { 4 } else { 2 },
        })
    }
}

/// Text in UTF-8.
struct Converted {
    text: String,
    /// False if some bytes had to be spelt out.
    is_exact: bool,
}

impl Characters {
    fn convert(&self, mut bytes: &[u8]) -> Converted {
        let mut converted = Converted {
            text: String::with_capacity(bytes.len()),
            is_exact: true,
        };
        while let Some(&first) = bytes.first() {
            let length = match first {
                ..0x80 => 1,
                SHIFT_2 => self.shifted_length,
                SHIFT_3 => 3,
                _ => 2,
            };
            let (character, rest) = bytes.split_at(length.min(bytes.len()));
            bytes = rest;
            if first.is_ascii() {
                converted.text.push(first.into());
            } else if let Some(unicode) = self.in_unicode.get(character) {
                converted.text.push_str(unicode);
            } else {
                converted.is_exact = false;
                for byte in character {
                    let _ = write!(converted.text, "\\x{byte:02X}");
                }
            }
        }
        converted
    }
}

impl Charset {
    fn convert(&self, bytes: &[u8]) -> Converted {
        let encoding = match self {
            Self::Utf8 => encoding_rs::UTF_8,
            Self::SingleByte(encoding) => encoding,
            Self::MultiByte(characters) => return characters.convert(bytes),
        };
        Converted {
            text: encoding.decode_without_bom_handling(bytes).0.into_owned(),
            is_exact: true,
        }
    }

    /// A name, in UTF-8.
    pub fn name(&self, bytes: &[u8]) -> String {
        self.convert(bytes).text
    }

    /// A row, in UTF-8.
    pub fn tuple(&self, tuple: Tuple) -> Tuple {
        if matches!(self, Self::Utf8) {
            return tuple;
        }
        let converted: Vec<_> = tuple
            .values()
            .map(|value| Some(self.convert(value?)))
            .collect();
        Tuple::from_cells(tuple.cells().zip(&converted).map(
            |(original, converted)| match converted {
                Some(Converted {
                    text,
                    is_exact: true,
                }) => Cell::Text(text.as_bytes()),
                Some(Converted {
                    text,
                    is_exact: false,
                }) => Cell::Unconvertible(text.as_bytes()),
                None => original,
            },
        ))
    }
}
