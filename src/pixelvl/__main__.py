"""`python -m pixelvl`, which is also what `accelerate launch -m pixelvl` runs."""

from pixelvl.cli.main import main

raise SystemExit(main())
