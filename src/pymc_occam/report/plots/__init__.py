"""Figures on arviz-plots, drawn alike by matplotlib, Bokeh and Plotly."""
