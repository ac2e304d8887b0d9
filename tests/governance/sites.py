import geopandas as gpd
import numpy as np
import pandas as pd


def sites(rows=60, seed=0):
    """Synthetic sites in Kansas."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "latitude": random.uniform(37, 40, rows).round(6),
            "longitude": random.uniform(-102, -95, rows).round(6),
            "name": [f"Site {number}" for number in range(rows)],
        }
    )


def as_points(frame, crs=4326):
    points = gpd.points_from_xy(frame.longitude, frame.latitude, crs=4326)
    return gpd.GeoDataFrame(frame.drop(columns=["latitude", "longitude"]), geometry=points).to_crs(crs)


def dms(degrees, pattern):
    seconds = round(abs(degrees) * 3600)
    return pattern.format(seconds // 3600, seconds // 60 % 60, seconds % 60)
