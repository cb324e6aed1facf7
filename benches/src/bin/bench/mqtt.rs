//! Sending to and receiving from Mosquitto at QoS 1, beside the client crate used by hand.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use rumqttc_v5::{
    AckMode, AsyncClient, Broker, BrokerSessionResumePolicy, Event, MqttOptions, Outgoing, Packet,
    PublishOptions,
};
use sea_streamer::consumer;
use sea_streamer_testkit::{servers::Mosquitto, unique_name};
use serde::{Deserialize, Serialize};

use crate::{
    job::{BATCH, Job, Tally},
    measure::{Measured, measure},
    ours,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    OursProduce,
    OursConsume,
    Produce,
    Consume,
}

/// A broker keeps messages only for a session, so each run has one, which is read to check the count.
pub(crate) async fn measure_run(program: Program, template: &Job) -> Result<Measured> {
    let broker = Mosquitto::start("max_queued_messages 0\nset_tcp_nodelay true");
    let job = Job {
        program: crate::job::Program::Mqtt(program),
        server: broker.url(),
        output: unique_name("topic"),
        ..template.clone()
    };
    consumer(&session_url(&job)).await?.close().await?;
    if matches!(program, Program::OursConsume | Program::Consume) {
        run(Program::OursProduce, &job).await?;
        return measure(vec![job.command()?], None);
    }
    let measured = measure(vec![job.command()?], None)?;
    run(Program::OursConsume, &job).await.map(|()| measured)
}

fn session_url(job: &Job) -> String {
    format!("{}/{1}?group=bench&mode=resumable&client_id={1}", job.server, job.output)
}

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    match program {
        Program::OursProduce => ours::produce(&format!("{}/{}", job.server, job.output), job).await,
        Program::OursConsume => consume(job).await,
        Program::Produce => produce_by_hand(job).await,
        Program::Consume => consume_by_hand(job).await,
    }
}

async fn consume(job: &Job) -> Result<()> {
    let (mut consumer, mut tally) = (consumer(&session_url(job)).await?, Tally::default());
    while tally.0 < job.count {
        let batch = consumer.next_batch(BATCH, Duration::ZERO).await?.context("it has ended")?;
        batch.iter().for_each(|message| tally.add(message.payload().unwrap_or_default()));
        consumer.ack_all(&batch);
    }
    consumer.close().await?;
    job.check(tally)
}

fn options(client_id: &str, job: &Job) -> Result<MqttOptions> {
    let (host, port) = job.address().split_once(':').context("no port")?;
    let mut options = MqttOptions::new(client_id, Broker::tcp(host, port.parse()?));
    let mut network = options.network_options();
    network.set_tcp_nodelay(true);
    options.set_network_options(network).set_max_request_batch(128).set_read_batch_size(128);
    Ok(options)
}

async fn produce_by_hand(job: &Job) -> Result<()> {
    let (client, mut events) =
        AsyncClient::builder(options("producer", job)?).capacity(BATCH).build();
    let (samples, count) = (job.payload.samples()?, job.count);
    let confirming = tokio::spawn(async move {
        let mut confirmed = 0;
        while confirmed < count {
            match events.poll().await? {
                Event::Incoming(Packet::PubAck(ack)) if ack.reason as u8 >= 0x80 => {
                    bail!("refused")
                }
                Event::Incoming(Packet::PubAck(_)) => confirmed += 1,
                _ => {}
            }
        }
        Ok(())
    });
    for payload in job.payloads(&samples) {
        client.publish(&job.output, payload, PublishOptions::at_least_once()).await?;
    }
    confirming.await?
}

/// It acknowledges each message once it has been looked at, as ours does.
async fn consume_by_hand(job: &Job) -> Result<()> {
    let mut options = options(&job.output, job)?;
    options
        .set_clean_start(false)
        .set_session_expiry_interval(Some(3600))
        .set_broker_session_resume_policy(BrokerSessionResumePolicy::AllowBrokerOnly)
        .set_receive_maximum(Some(u16::MAX))
        .set_unlimited_incoming_packet_size()
        .set_ack_mode(AckMode::Manual);
    let (client, mut events) = AsyncClient::builder(options).unbounded().build();
    let (mut tally, mut acknowledged) = (Tally::default(), 0);
    while acknowledged < job.count {
        match events.poll().await? {
            Event::Incoming(Packet::Publish(message)) => {
                tally.add(&message.payload);
                client.try_ack(&message)?;
            }
            Event::Outgoing(Outgoing::PubAck(_)) => acknowledged += 1,
            _ => {}
        }
    }
    job.check(tally)
}
