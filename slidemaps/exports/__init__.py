"""Write tables, GeoJSON, images and HTML reports from the stores."""
