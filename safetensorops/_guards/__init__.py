"""One hazard family a module. Guards declare and judge; they do not patch, or import each other."""
