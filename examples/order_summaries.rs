//! Captures orders and customers from PostgreSQL, joins them by foreign key, and keeps a summary of
//! each order in a table of the same database, exactly once.
//!
//! ```sql
//! CREATE TABLE customers (id bigint PRIMARY KEY, name text NOT NULL);
//! CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint NOT NULL, cents bigint NOT NULL);
//! CREATE TABLE summaries (id bigint PRIMARY KEY, customer text NOT NULL, cents bigint NOT NULL);
//! ALTER TABLE customers REPLICA IDENTITY FULL;
//! ```
//!
//! `cargo run --example order_summaries --features postgres -- --database app@localhost/shop`

use clap::Parser;
use sea_streamer::{
    Guarantee, JsonKey,
    codec::Json,
    topology::{Application, Source, Topology},
};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Args {
    /// USER@HOST/DATABASE. A password can be in PGPASSWORD
    #[arg(long)]
    database: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Customer {
    name: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    customer_id: i64,
    cents: i64,
}

/// A captured row's key is an object of its primary key's columns.
#[derive(Serialize)]
struct Id {
    id: i64,
}

/// Its `id` comes from the key, which is the order's.
#[derive(Clone, Serialize, Deserialize)]
struct Summary {
    customer: String,
    cents: i64,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let database = Args::parse().database;
    let captured = |table| format!("postgres+cdc://{database}/{table}?group=summaries");

    let topology = Topology::new();
    let customers =
        topology.table("customers", Source::<Customer>::new(captured("customers"), Json));
    topology
        .table("orders", Source::<Order>::new(captured("orders"), Json))
        .join_foreign(
            "summaries",
            &customers,
            |order| JsonKey(Id { id: order.customer_id }),
            |order, customer| Summary { customer: customer.name, cents: order.cents },
        )
        .to(format!("postgres+table://{database}/summaries"), Json);
    Application::new(&topology).guarantee(Guarantee::ExactlyOnce).run().await.map(drop)
}
