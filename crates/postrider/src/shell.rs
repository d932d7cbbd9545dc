//! Commands that are printed for an operator to paste.

/// Quotes text, if it needs that, so that a POSIX shell reads it as one word.
pub(crate) fn word(text: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-./:@".contains(letter);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A flag with its value, written so that a value with a leading dash is not taken for a flag.
pub(crate) fn flag(name: &str, value: &str) -> String {
    let joint = if value.starts_with('-') { '=' } else { ' ' };
    format!("--{name}{joint}{}", word(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_gives_back_each_word_unchanged() {
        for text in ["plain", "", "it's", "$(id) `id` \\ \"*\"", "a\nb", "~"] {
            let script = format!("printf %s {}", word(text));
            let shell = std::process::Command::new("sh")
                .args(["-c", &script])
                .output();
            assert_eq!(shell.unwrap().stdout, text.as_bytes());
        }
        assert_eq!(flag("route", "-x"), "--route=-x");
    }
}
