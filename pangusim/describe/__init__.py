"""What was understood of a model or a hardware profile: the results of `pangusim model` and `pangusim hardware`."""
