"""`python -m perf_recipes.cli`, for where the `perf-recipes` script is not on the path."""

from perf_recipes.cli import main

raise SystemExit(main())
