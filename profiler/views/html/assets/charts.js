// Plotly, in the page's colours.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function plot(element, data, layout, config) {
  const axis = { gridcolor: colour("rule"), zeroline: false };
  const template = {
    data: {
      bar: [{ hoverinfo: "text", error_x: { color: colour("text") } }],
      scatter: [{ hoverinfo: "text" }],
    },
    layout: {
      paper_bgcolor: colour("back"),
      plot_bgcolor: colour("back"),
      colorway: colour("series").split(" "),
      font: { color: colour("text"), family: "system-ui, sans-serif" },
      hoverlabel: { bgcolor: colour("panel"), font: { color: colour("text") }, align: "left" },
      modebar: { bgcolor: colour("back"), color: colour("quiet"), activecolor: colour("text") },
      margin: { l: 64, r: 10, t: 34, b: 44 },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      showlegend: true,
      xaxis: axis,
      yaxis: axis,
    },
  };
  return Plotly.react(element, data, { ...layout, template }, {
    responsive: true,
    displaylogo: false,
    showTips: false,
    doubleClick: "autosize",
    modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d"]],
    ...config,
  });
}
