"""Settings, optimisers, the step, the loop and run folders."""
