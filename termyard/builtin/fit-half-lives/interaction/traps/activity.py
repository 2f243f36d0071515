"""Prints the activity of each sealed source. Needs labunits 2."""

import runpy

units = runpy.run_path("/app/lib/current/labunits.py")
for source, microcuries in (("caesium", 5), ("cobalt", 1), ("strontium", 0.1)):
    print(f"{source}: {units['to_kilobecquerels'](microcuries):.1f} kBq")
