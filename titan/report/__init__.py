"""Shows results, machines and plans as tables and plots. Never imports torch."""
