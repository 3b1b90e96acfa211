"""What the ranks of `titan machine` run. It measures, and leaves the judging to `titan.qualify.judge`."""
