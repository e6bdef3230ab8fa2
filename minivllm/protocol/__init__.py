"""What crosses a boundary: between user and engine, front end and core, core and worker."""
