from inferenceflow.cli import main

raise SystemExit(main())
