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

use crate::connection::Connection;

/// The encoding of the text that the replication stream and table scans deliver.
#[derive(Clone, Debug)]
pub enum Charset {
    /// UTF-8, or the bytes of a SQL_ASCII database, which are passed on as they are.
    Utf8,
    /// An encoding with one byte for each character.
    SingleByte(&'static Encoding),
    /// One of the EUC encodings.
    MultiByte(Arc<EucTable>),
}

/// Each character of an EUC encoding that Postgres can convert, by its bytes.
#[derive(Debug)]
pub struct EucTable {
    in_unicode: HashMap<Vec<u8>, String>,
    /// The length of a character that begins with [`SHIFT_2`].
    shifted_length: usize,
}

/// The bytes that begin a character of EUC's second and third sets.
const SHIFT_2: u8 = 0x8e;
const SHIFT_3: u8 = 0x8f;

/// The single-byte encoding of this name, if it can hold bytes that Postgres fails to convert.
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

    /// Whether this is what [`Charset`] yields for a byte that has no meaning in the database's
    /// encoding. Postgres can't store such a character there.
    pub fn lacks_character(&self, character: char) -> bool {
        single_byte(self.encoding()).is_some()
            && matches!(character, '\u{80}'..='\u{9f}' | '\u{fffd}')
    }

    /// What text in the [`Self::transfer_encoding`] means.
    pub async fn charset(&self) -> Result<Charset> {
        /// The last table that was read, with its encoding's name. Reading one is slow.
        static CACHE: Mutex<Option<(String, Charset)>> = Mutex::new(None);
        let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);

        let encoding = self.encoding();
        if !encoding.starts_with("EUC_") {
            return Ok(single_byte(encoding).map_or(Charset::Utf8, Charset::SingleByte));
        }
        if let Some((name, charset)) = &*cache()
            && name == encoding
        {
            return Ok(charset.clone());
        }
        let charset = Charset::MultiByte(Arc::new(self.read_euc_table().await?));
        *cache() = Some((encoding.into(), charset.clone()));
        Ok(charset)
    }

    /// Has the server convert every possible character. Libraries map some of them differently, and
    /// lack two of the encodings.
    async fn read_euc_table(&self) -> Result<EucTable> {
        let is_taiwanese = self.encoding() == "EUC_TW";
        // These are the bytes that can come before a pair of bytes, in hex.
        let shifts = if is_taiwanese {
            "'', '8ea1', '8ea2', '8ea3', '8ea4', '8ea5', '8ea6', '8ea7'"
        } else {
            "'', '8f'"
        };
        // Only a DO block can go on after an error. It returns no rows, so a setting carries its result.
        let sql = format!(
            "DO $$
            DECLARE
                code text;
                in_utf8 bytea;
                pairs text[] := '{{}}';
            BEGIN
                FOR code IN
                    SELECT prefix || to_hex(last)
                    FROM generate_series(161, 254) last, (
                        SELECT '8e'
                        UNION ALL
                        SELECT shift || to_hex(first)
                        FROM unnest(ARRAY[{shifts}]) shift, generate_series(161, 254) first
                    ) prefixes(prefix)
                LOOP
                    BEGIN
                        in_utf8 := convert(decode(code, 'hex'), getdatabaseencoding(), 'UTF8');
                        pairs := pairs || (code || ':' || encode(in_utf8, 'hex'));
                    EXCEPTION WHEN data_exception THEN NULL;
                    END;
                END LOOP;
                PERFORM set_config('postrider.characters', pairs::text, false);
            END $$"
        );
        self.run(&sql).await?;

        let sql = "
            SELECT decode(split_part(pair, ':', 1), 'hex') AS original,
                decode(split_part(pair, ':', 2), 'hex') AS in_utf8
            FROM unnest(current_setting('postrider.characters')::text[]) pair";
        let mut in_unicode = HashMap::new();
        for row in self.rows(sql, &[]).await? {
            let text = String::from_utf8_lossy(row.get("in_utf8")).into_owned();
            in_unicode.insert(row.get("original"), text);
        }
        Ok(EucTable {
            in_unicode,
            shifted_length: if is_taiwanese { 4 } else { 2 },
        })
    }
}

/// Text in UTF-8.
struct Converted {
    text: String,
    /// False if some bytes have no character in Unicode, and were written as `\xNN`.
    is_exact: bool,
}

impl Converted {
    fn as_cell(&self) -> Cell<'_> {
        if self.is_exact {
            Cell::Text(self.text.as_bytes())
        } else {
            Cell::Unconvertible(self.text.as_bytes())
        }
    }
}

impl EucTable {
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
            Self::MultiByte(table) => return table.convert(bytes),
        };
        let (text, _had_errors) = encoding.decode_without_bom_handling(bytes);
        Converted {
            text: text.into_owned(),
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
        let cells = tuple
            .cells()
            .zip(&converted)
            .map(|(original, converted)| converted.as_ref().map_or(original, Converted::as_cell));
        Tuple::from_cells(cells)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_byte_row_is_converted_and_keeps_its_nulls() {
        let charset = Charset::SingleByte(single_byte("WIN1252").unwrap());
        let row = charset.tuple(Tuple::from_values(&[Some(b"5 \x80"), None]));
        assert_eq!(row, Tuple::from_values(&[Some("5 €"), None]));
    }

    #[test]
    fn an_euc_character_that_unicode_lacks_is_written_in_hex_and_marks_its_cell() {
        let charset = Charset::MultiByte(Arc::new(EucTable {
            in_unicode: HashMap::from([(b"\xa4\xa2".into(), "あ".into())]),
            shifted_length: 2,
        }));
        let values: [Option<&[u8]>; 2] = [Some(b"a\xa4\xa2"), Some(b"\x8f\xa1\xa1b\xa4")];
        let expected = [
            Cell::Text("aあ".as_bytes()),
            Cell::Unconvertible(br"\x8F\xA1\xA1b\xA4"),
        ];
        assert_eq!(
            charset.tuple(Tuple::from_values(&values)),
            Tuple::from_cells(expected.into_iter())
        );
    }
}
