//! Rows that would take unbounded time or memory, and values that must arrive as they were written.
