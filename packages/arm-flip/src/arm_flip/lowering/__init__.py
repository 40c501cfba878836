"""What happens inside Arm's backend, on each delegate.

passes -> graphs (read as values) -> choice -> graphs (write)

`choice` asks `volumes`, `layouts`, `transposes` and `borders` for sites and their forms, and `cost`
for what each would cost.
"""
