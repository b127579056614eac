"""Kernels compiled from terms. This package lowers terms to `steps`, and `cpu` schedules and emits them."""
