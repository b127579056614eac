"""From a launcher and its kernels to theorems about every size. `docs/trust.md` says which files are trusted."""
