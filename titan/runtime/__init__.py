"""The processes of a job: starting them, joining them, watching them and ending them."""
