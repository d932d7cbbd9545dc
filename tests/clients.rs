//! Clients and commands that must not be able to take the relay down.
