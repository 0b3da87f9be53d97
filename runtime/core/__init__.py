"""Shared types and utilities: errors, images, frames, files, URLs and configuration."""
