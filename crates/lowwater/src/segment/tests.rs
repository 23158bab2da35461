mod brute_force;
mod cases;
mod oracle;
mod pools;
mod rules;
